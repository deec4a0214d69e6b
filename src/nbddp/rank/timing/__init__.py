"""Where a rank's steps go. ``timer`` splits them at the step boundary, and ``samples`` finds the user's lines."""
