"""The notebook's side of a cluster: its life, its runs and their results."""
