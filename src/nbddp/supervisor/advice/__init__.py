"""The warnings about a run's training. ``adviser`` collects the ranks' evidence, and the rest are pure functions."""
