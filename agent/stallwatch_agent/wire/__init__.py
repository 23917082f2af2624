"""The report: the one form of evidence that passes from a node to the server."""
