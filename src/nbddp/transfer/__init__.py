"""Pickling variables for another process. Both the notebook and the ranks use it."""
