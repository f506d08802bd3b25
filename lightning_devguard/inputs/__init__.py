"""`check_inputs`, and the statistics of the validation data that it goes by."""
