"""Why ranks that should do the same have parted ways."""
