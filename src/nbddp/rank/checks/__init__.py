"""Gathering the evidence for the warnings, on a rank. ``supervisor/advice`` compares it across the ranks.

``checks`` follows the run, and calls a class for each subject. None of them issues a collective or draws a random
number, a step waits for the GPU only in the one case in ``optimizers``, and they look less often as a run goes on. They
keep no reference to a parameter: a strong one would keep its memory, and a weak one makes torch refuse to swap it, as
``Module.to`` does with sharded ones.
"""
