"""What a rank must do differently on NCCL, where a collective returns at once and it is the GPU that waits.

Cutting a group takes two rounds, since an aborted kernel raises nothing, and may even pass wrong data to its peers:

1. ``Seal``. No further collective starts. A rank whose GPU cannot finish what it has queued is *spoiled*
   (``backlog``), and ``Released`` is made pending in the user's code (``release``).
2. ``Release``. Only now are the communicators aborted, so whoever wakes from a wait raises before its next line.

The weights stay good because the step boundary queues no update until the collectives before it have completed.
"""
