"""`check_inputs`: compare a user's inputs with the statistics of the validation data."""
