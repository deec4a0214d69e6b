"""``nbddp run``: running a script or a notebook with no browser."""
