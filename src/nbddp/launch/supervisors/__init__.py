"""Starting a supervisor and reaching it, on this machine or through SSH."""
