"""The private names of Lightning and torch that the guard relies on, and temporary patches."""
