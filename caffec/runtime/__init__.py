"""Runs compiled programs: weights, data, the training loop and snapshots."""
