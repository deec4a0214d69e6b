"""The magics, and the views that show a run in a notebook."""
