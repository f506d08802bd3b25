"""Ways to read a model's state without changing it."""
