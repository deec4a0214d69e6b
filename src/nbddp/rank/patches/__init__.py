"""Every change that nbddp makes to Python, torch or a framework inside a rank.

Each goes through ``wrapping`` and is listed, with its reason, in docs/frameworks.md. A test holds the two equal.
"""
