"""``nbddp export``: turning a notebook into a script for torchrun."""
