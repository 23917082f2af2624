"""Reading the records that probes write."""
