"""Planted placement faults and healthy look-alikes: `python -m benchmarks.placement`."""
