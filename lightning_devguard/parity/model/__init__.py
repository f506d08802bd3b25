"""Ways to look at a model without changing it. Both processes use the same ones."""
