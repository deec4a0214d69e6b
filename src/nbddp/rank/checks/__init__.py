"""Gathering the evidence for the warnings, on a rank. ``supervisor/advice`` compares it across the ranks.

``checks`` follows the run, and calls a class for each subject. None of them issues a collective, draws a random number
or waits for a GPU, and they look less often as a run goes on.
"""
