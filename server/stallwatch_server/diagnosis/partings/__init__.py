"""Tells how ranks parted: by a branch, out of a loop, or in the arguments of one call."""
