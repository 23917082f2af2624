"""Reads the stall warnings and collective timeouts in a saved log."""
