"""Reach a point at which a fit can be saved, on every rank, before a signal takes effect."""
