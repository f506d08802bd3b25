"""Comparisons that turn two records into findings. They run no model."""
