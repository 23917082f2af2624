"""The job document, which is the stored format, and its wording."""
