"""Resuming: exactly on the same hardware, and with a report of what changes on other hardware."""
