"""Reads what the job's source says about the positions that its ranks store."""
