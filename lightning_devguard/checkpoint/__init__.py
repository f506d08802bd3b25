"""Checkpoint files: writing portable ones, and reading anyone's."""
