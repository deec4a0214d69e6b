"""The IPython shell that runs a rank's cells, and access to its variables."""
