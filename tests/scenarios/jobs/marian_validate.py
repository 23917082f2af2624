"""A validation script that was written for a pipe, and is given a file's name."""

import sys

translations = sys.stdin.readlines()  # <- stdin
print(len(translations))
