"""The new process's side: load the file as the user would, and hold it against the record."""
