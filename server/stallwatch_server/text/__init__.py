"""Words and text files."""
