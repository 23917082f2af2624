"""The part of stallwatch that runs on each node. Every name in this package is private."""
