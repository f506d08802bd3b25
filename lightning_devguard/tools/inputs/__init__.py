"""`check_inputs`, and the validation data statistics that it compares inputs with."""
