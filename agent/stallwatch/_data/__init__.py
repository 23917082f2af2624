"""Watches what a rank reads from its input, and how its steps go."""
