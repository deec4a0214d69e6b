"""A run while it lasts: its tasks, output, prompts and Stop."""
