"""A rank is idle on a lock, stdin, a child, a file, a socket or a sleep."""

from stallwatch_server.diagnosis.absence.cause import Cause, Line, Suspect
from stallwatch_server.diagnosis.absence.stacks import library_calls, user_frame
from stallwatch_server.diagnosis.absence.trail import (
    Link,
    follow,
    into_member,
    lines_of,
    start_of,
    waits_for_unknown_thread,
    workers,
)

# For what is at the far end of the wait: its name, and the fix.
_ENDS = {
    "stdin": (
        "input on stdin",
        "nobody will type an answer in a batch job. Pass it as an option or a variable, "
        "and start child programs with stdin from /dev/null.",
    ),
    "file_lock": (
        "a file lock",
        "make the holder release the lock, or give each rank its own file.",
    ),
    "lock_file": (
        "a lock file",
        "delete the lock file if an earlier job left it behind; otherwise look at its holder.",
    ),
    "lock": (
        "a lock",
        "find the thread that should release or signal it. Take locks in one order, and do not "
        "fork while another thread holds one.",
    ),
    "child": ("a child process", "look at the child process, and wait for it with a timeout."),
    "pipe_read": ("a pipe", "make the writer send its data, or close its end of the pipe."),
    "pipe_write": (
        "a full pipe",
        "read the pipe while its writer runs: use communicate() rather than wait().",
    ),
    "socket": ("a socket", "check the peer, and give the call a timeout."),
    "file": ("a file", "check the mount and its server from this node."),
    "flush": ("the disk", "check the mount and its server from this node."),
    "sleep": ("a sleep", "find what this line waits for, and give up after a time limit."),
    "stopped": ("a stopped process", "continue it with kill -CONT, and find what stopped it."),
    "dead": ("a process that has ended", "find why it ended, and check for that while waiting."),
}
_OTHER_END = ("an event", "find what this line waits for, and give the call a timeout.")


def advice_for(end: Link) -> str:
    return _ENDS.get(end.awaits, _OTHER_END)[1]


def may_end_unaided(end: Link) -> bool:
    """Whether the wait is on a clock, a disk or a peer: all that a healthy long phase idles on."""
    if end.awaits == "lock":
        # Native code may wait so for a device or a server. Python's own locks need a thread.
        innermost = end.thread.stack[0] if end.thread.stack else None
        return not (innermost and (innermost.user or innermost.where.startswith("threading.py:")))
    return end.awaits not in ("stdin", "pipe_write", "stopped", "dead")


def _idle_workers(suspect: Suspect, trail: list[Link]) -> list[Line]:
    """A rank that polls or waits for an event may well be waiting for these."""
    if len(trail) > 1 or trail[0].awaits not in ("sleep", "lock", "poll"):
        return []
    links = [into_member(member, "child") for member in workers(suspect.process)]
    busy = [link for link in links if user_frame(link.thread)]
    return [link.line() for link in busy if "torch/utils/data/" not in library_calls(link.thread)][
        :2
    ]


def find_block(suspect: Suspect) -> Cause:
    trail = follow(suspect.process, start_of(suspect.process))
    end = trail[-1]
    # The holder of a file lock may sleep for good reasons; that it keeps the lock is the fault.
    telling = next((link for link in trail if link.awaits == "file_lock"), end)
    if end.awaits == "stdin":
        telling = end
    elif len(trail) > 1 and waits_for_unknown_thread(trail[0]):
        telling = trail[0]
    name = _ENDS.get(telling.awaits, _OTHER_END)[0]
    if telling.member is not suspect.process:
        name = f"{telling.member.command}, which is blocked on {name}"
    lines = lines_of(trail)
    return Cause(
        kind="blocked",
        state=f"blocked on {name}",
        lines=(*(lines if telling is end else lines[::-1]), *_idle_workers(suspect, trail)),
        advice=advice_for(telling),
        lasted_s=suspect.idle_s,
        self_inflicted=end.awaits == "stdin" and all(on.awaits != "file_lock" for on in trail),
        may_pass=may_end_unaided(end),
        nap_s=end.member.nap_s if end.thread.main else None,
    )
