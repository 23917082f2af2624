"""Reads one job's records on one node, and reports them."""
