"""The jobs in memory, and when each is diagnosed."""
