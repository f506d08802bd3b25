"""The checkpoint format, and safe reading of anyone's files. Nothing here runs code from a file unless asked."""
