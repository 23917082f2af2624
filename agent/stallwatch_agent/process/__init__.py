"""Gathers evidence from outside a process. Nothing here pauses or signals what it looks at."""
