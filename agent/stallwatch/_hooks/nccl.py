"""Sets the variables without which NCCL's waits cannot be told from work. The job's own hold."""

import os


def name_threads() -> None:
    """Its proxy thread spins, and otherwise looks like one of the job's."""
    os.environ.setdefault("NCCL_SET_THREAD_NAME", "1")


def record_completions() -> None:
    """Turn PyTorch's flight recorder on, as it is by default from torch 2.11."""
    if "TORCH_FR_BUFFER_SIZE" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")
