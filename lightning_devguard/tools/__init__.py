"""What users call by themselves, outside a fit: the command and the public functions."""
