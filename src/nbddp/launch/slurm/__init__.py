"""Ranks in a Slurm allocation."""
