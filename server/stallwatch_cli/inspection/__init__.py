"""Diagnosing a job that has no probe in it, from outside alone."""
