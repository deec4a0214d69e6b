"""Passing a run's metrics on to TensorBoard, Weights & Biases or MLflow, each in a process of its own.

So a tracker's imports, threads, retries and crashes are never the supervisor's, whose loop must always run.
"""
