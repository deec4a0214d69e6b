"""The one process that owns a cluster: its ranks, runs, Stop and recovery."""
