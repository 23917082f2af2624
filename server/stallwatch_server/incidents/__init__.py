"""From findings to incidents and their evidence."""
