"""Live cells: work that a rank does between two steps of the background run, on that run's own thread.

1. ``pause`` stops the loop just before a step's first forward pass. The supervisor sees that all stop at the same one.
2. ``visit`` runs each task there. ``loop_variables`` shows it the loop's locals, and ``patches/live`` keeps what it
   reads as it was.
3. Its collectives go to groups of their own (``twins``), so that nothing that it does can cut the training's.
"""
