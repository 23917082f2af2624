"""Finds the thread that runs each rank's training loop, which need not be the main one."""

from msgspec.structs import replace

from stallwatch_agent.wire.process import Process, ThreadState
from stallwatch_cli.inspection.positions import in_collective

Entry = tuple[str, str]
"""The file and the function with which a thread enters the user's code."""


def follow_training_threads(ranks: list[list[Process]]) -> None:
    """Where ranks wait in collectives on another thread, mark that as main in every sample.

    On a rank that is elsewhere, it is the thread that was started on the same function.
    """
    waiting = [thread for samples in ranks for each in samples if (thread := in_collective(each))]
    entries = {_entry(thread) for thread in waiting}
    if any(thread.main for thread in waiting) or not waiting:
        return
    for samples in ranks:
        samples[:] = (_following(sample, entries) for sample in samples)


def _following(process: Process, entries: set[Entry | None]) -> Process:
    alike = (t for t in process.threads if t.stack and not t.main and _entry(t) in entries - {None})
    loop = in_collective(process) or next(alike, None)
    if loop is None:
        return process
    threads = tuple(replace(thread, main=thread is loop) for thread in process.threads)
    return replace(process, threads=threads, nap_s=None)


def _entry(thread: ThreadState) -> Entry | None:
    frame = next((frame for frame in reversed(thread.stack or ()) if frame.user), None)
    return (frame.where.rpartition(":")[0], frame.function) if frame else None
