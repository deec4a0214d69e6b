"""Finding what cannot complete, cutting it, forming the groups again, and repairing the models."""
