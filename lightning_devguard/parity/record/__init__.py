"""Runs in the training process: copy what a later check needs, without changing the run."""
