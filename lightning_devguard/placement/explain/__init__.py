"""Turn a device or dtype error into the tensor, the line and the fix."""
