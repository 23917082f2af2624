"""Reads the records that probes write."""
