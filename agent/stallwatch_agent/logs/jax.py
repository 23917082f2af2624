"""Reads the errors of JAX's coordination service, which name the processes that it misses."""

import re

from msgspec.structs import replace

from stallwatch_agent.logs.attempts import Attempts
from stallwatch_agent.logs.lines import RANK, Line, Phrases, Writer, remember
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.logs import Accusation, Charge, RankError, Trouble

CUES = (
    *("DEADLINE_EXCEEDED", "Barrier timed out", "task names", "heartbeat timeout"),
    *("sending heartbeats", "leader task", "RegisterTask", "join the rendezvous"),
)

_TASK = rf"/replica:\d+/task:({RANK})"
_NAMED_TASK = re.compile(rf"task:({RANK})")
# Newer releases give a task as a bare number, on a line of its own.
_NUMBERED_TASK = re.compile(rf"(?:.*[:|\])Z])?\s*({RANK})\s*")
_NUMBERS_IN_LINE = re.compile(rf"(?:\s+{RANK}(?=\s|$))*")
_START_UP = re.compile(r"PjRT_Client_Connect|Wait_for_all_tasks|WaitForAllTasks")
_PATIENCE = 1
"""Lines without a task, such as the first half of a wrapped name, before a list has ended."""


class JaxReader:
    def __init__(self, attempts: Attempts, notes: set[str]) -> None:
        self._attempts = attempts
        self._notes = notes
        self._barriers: dict[Writer, Accusation] = {}
        """The one that each writer's message is about."""
        self._lists: dict[Writer, tuple[Accusation, str, int]] = {}
        """Those being read, each with the line before and the lines since its last name."""
        self._phrases = Phrases(
            {
                r"Barrier timed out\. (?:Barrier_id|Id): (\S{1,200}?)\.(?:\s|$)": self._on_barrier,
                rf"tasks that reached the barrier: ({RANK})/({RANK})\.": self._on_count,
                r"task names:": self._on_task_names,
                r"stopped sending heartbeats\):": self._on_unhealthy,
                rf"{_TASK} heartbeat timeout": self._on_heartbeat,
                r"Either the leader task was preempted": self._on_no_leader,
                r"CoordinationService/RegisterTask": self._on_joining,
                r"GetKeyValue\(\) timed out with key: \S{0,40}?local_topology\S{0,20}?[:/]"
                rf"({RANK}) and duration": self._on_joining,
                r"Termination timeout for .{1,300}? of \d+ seconds exceeded": self._on_timeout,
                r"and may be stuck\. Expected \d+ threads": self._on_slow_rendezvous,
                r"DEADLINE_EXCEEDED: GetKeyValue\(\) timed out": self._on_timeout,
            }
        )

    def read(self, line: Line) -> None:
        is_progress_bar = line.text.endswith(("/s]", "/it]"))
        if not is_progress_bar and (listing := self._lists.pop(line.writer, None)):
            accusation, before, skipped = listing
            bare = None if skipped or before else _NUMBERED_TASK.fullmatch(line.text[-200:])
            names = _named_tasks(before + line.text.lstrip()) or (bare and [bare[1]])
            if names:
                self._name(accusation, names, line)
            if names or skipped < _PATIENCE:
                rest = "" if names else line.text[-8:]
                self._lists[line.writer] = accusation, rest, 0 if names else skipped + 1
        self._phrases.read(line)

    def pause(self) -> None:
        """Called where lines are skipped."""
        self._phrases.forget()
        self._lists.clear()

    def _on_barrier(self, match: re.Match[str], line: Line) -> None:
        name = re.sub(r"::\d+", "", match[1])
        charge: Charge = "shutdown" if name.startswith("Shutdown") else "barrier"
        if _START_UP.search(name):
            charge, name = "joining", ""
        remember(self._barriers, line.writer, self._accuse(line, "timeout", charge, clip(name)))

    def _barrier(self, line: Line) -> Accusation:
        return self._barriers.get(line.writer) or self._accuse(line, "timeout", "barrier")

    def _on_count(self, match: re.Match[str], line: Line) -> None:
        arrived = int(match[1]), int(match[2])
        self._attempts.accuse(replace(self._barrier(line), arrived=arrived))

    def _on_task_names(self, match: re.Match[str], line: Line) -> None:
        self._open_list(self._barrier(line), match, line)

    def _on_unhealthy(self, match: re.Match[str], line: Line) -> None:
        self._open_list(self._accuse(line, "lost peer", "no heartbeat"), match, line)

    def _open_list(self, accusation: Accusation, match: re.Match[str], line: Line) -> None:
        """Read the names that follow on this line, if its breaks were lost, and await more."""
        rest = match.string[match.end() :]
        numbers = _NUMBERS_IN_LINE.match(rest)
        names = _named_tasks(rest) or (numbers[0].split() if numbers else [])
        self._name(accusation, names, line)
        remember(self._lists, line.writer, (accusation, "" if names else rest.strip()[-8:], 0))

    def _name(self, accusation: Accusation, names: list[str], line: Line) -> None:
        self._attempts.accuse(replace(accusation, ranks=tuple(map(int, names)), line=line.number))

    def _on_heartbeat(self, match: re.Match[str], line: Line) -> None:
        self._name(self._accuse(line, "lost peer", "no heartbeat"), [match[1]], line)

    def _on_no_leader(self, match: re.Match[str], line: Line) -> None:
        self._name(self._accuse(line, "lost peer", "no leader"), ["0"], line)

    def _on_joining(self, match: re.Match[str], line: Line) -> None:
        self._name(self._accuse(line, "timeout", "joining"), list(match.groups()), line)

    def _on_slow_rendezvous(self, match: re.Match[str], line: Line) -> None:
        self._notes.add(
            "Whom XLA waited for: it warns that a rendezvous of one process's devices may be "
            "stuck, but names no process. A long compilation does that too."
        )

    def _on_timeout(self, match: re.Match[str], line: Line) -> None:
        self._attempts.record(RankError(rank=None, trouble="timeout", line=line.number))

    def _accuse(self, line: Line, trouble: Trouble, charge: Charge, name: str = "") -> Accusation:
        """The service sends its error to all, the missing too, so its writer is no witness."""
        operation = f'barrier "{name}"' if name else None
        self._attempts.record(
            RankError(rank=None, trouble=trouble, line=line.number, operation=operation)
        )
        accusation = Accusation(charge=charge, ranks=(), line=line.number, subject=name)
        self._attempts.accuse(accusation)
        return accusation


def _named_tasks(text: str) -> list[str]:
    """List the tasks up to the next message, which may name one that did come."""
    return _NAMED_TASK.findall(re.split("first task|Barrier timed|The following", text)[0])
