"""NCCL's own word: the profiler plugin, the reader of its record, and a client of RAS."""
