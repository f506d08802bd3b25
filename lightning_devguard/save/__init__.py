"""When a fit saves, and how: the schedule, signals, the host copy, the background writer and retention."""
