"""The stallwatch server. Its interface is HTTP: every name in this package is private."""
