"""The bad-device finder: probes, test plans, verdicts. ``probes`` runs on the ranks, and the rest in the notebook."""
