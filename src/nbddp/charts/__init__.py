"""Drawing metrics with matplotlib. It takes arrays, and knows nothing of ranks' processes or of Jupyter."""
