"""Threads, processes and amounts as people read them."""

import re
import signal

from stallwatch_agent.wire.pause import Events
from stallwatch_agent.wire.process import Growth, Member, ThreadState
from stallwatch_server.text.words import counted, format_duration

_OF_THE_RANK = re.compile(
    r"^(waits|polls|sleeps|sits|spins|prints|gets|retries|writes|runs|uses|makes|is|has)\b"
    r"|(?<=, )(reads|writes|transfers)\b"
)


def format_bytes(amount: float) -> str:
    for unit in ("B", "kB", "MB"):
        if amount < 1000:
            return f"{amount:.0f} {unit}"
        amount /= 1000
    return f"{amount:,.1f} GB"


def name_threads(thread: ThreadState) -> str:
    if thread.count > 1:
        return f'{thread.count:,} threads like "{thread.name}"'
    return f'thread "{thread.name}"'


def name_member(member: Member, role: str) -> str:
    if member.count > 1:
        return f"{member.count:,} {role} processes ({member.command}, such as pid {member.pid})"
    return f"{role} process {member.pid} ({member.command})"


def conjugate(count: int, phrase: str) -> str:
    """``waits for a lock`` or, of several, ``wait for a lock``."""
    verb, space, rest = phrase.partition(" ")
    if count > 1:
        verb = {"is": "are", "was": "were", "has": "have", "retries": "retry"}.get(
            verb, verb.removesuffix("s")
        )
    return verb + space + rest


def of_several(what: str, ranks: int) -> str:
    """A line of evidence, worded for one rank, as it reads for that many."""
    if ranks == 1:
        return what
    if what.startswith("its "):
        return f"on each, {what.replace('its', 'the', 1)}"
    if not _OF_THE_RANK.match(what):
        return what
    return _OF_THE_RANK.sub(lambda verb: conjugate(ranks, verb[0]), what)


def describe_ending(member: Member) -> str:
    if member.status is None or member.status >= 0:
        return f"has exited with status {member.status}"
    try:
        return f"was killed by {signal.Signals(-member.status).name}"
    except ValueError:
        return f"was killed by signal {-member.status}"


def describe_growth(growth: Growth) -> str:
    if growth.resource == "memory":
        change = f"memory grew from {format_bytes(growth.start)} to {format_bytes(growth.now)}"
    else:
        noun = "thread" if growth.resource == "threads" else "open descriptor"
        change = f"went from {growth.start:,} to {counted(growth.now, noun)}"
    return f"{change} in {format_duration(growth.over_s)}"


def describe_events(events: Events) -> str:
    what = {
        "line": "prints new lines",
        "answer": "gets answers to its requests",
        "file": "writes to a file that grows",
        "child": "runs one command after another",
        "repeat": "prints the same lines again",
        "retry": "retries without success",
    }[events.kind]
    return f"{what} ({events.count:,} in {format_duration(events.last_s - events.first_s)})"
