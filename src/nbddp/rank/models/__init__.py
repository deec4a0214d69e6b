"""The models and optimizers on a rank: what each run does to them, and their audit, repair and copy.

``registry`` follows the wrappers and ``updates`` the optimizers. After a fault, ``auditing`` reports the evidence,
the supervisor decides (``supervisor/recovery/repairs.py``), and ``repairing`` does what it is told.
"""
