"""Reads the errors with which ranks give up: PyTorch's timeouts and mismatches, and crashes."""

import re
import signal
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from stallwatch._files import is_user_file
from stallwatch_agent.logs.history import BoundedHistory
from stallwatch_agent.logs.lines import MAX_WRITERS, RANK, Line, Phrases, Writer, remember
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.logs import FailedAttempt, RankError, Trouble

CUES = (
    *("Traceback (", "Timed out", "by peer", "Watchdog", "enqueued", "monitoredBarrier"),
    *("on ranks.", "exitcode", "srun: error", "BAD TERM", "peer ranks", "nranks"),
    *("Horovod has", "was aborted", "op.nbytes", "pair closure"),
)

_NUMBER = r"-?\d{1,19}"
_GROUP = (
    r"\[PG (?:ID \d+ PG GUID )?(?P<group>\w{1,64}?) (?:\([^()]{0,64}\))? "
    rf"Rank (?P<rank>{RANK})\] "
)
_EXCEPTION = re.compile(
    r"(?:^\s?|[:|)\]Z]\s)((?:\w+\.){0,8}\w{0,64}(?:Error|Exception|Exit))(?::|$)"
)
_EQUAL_SIZES = ("allreduce", "broadcast", "reduce", "_allgather_base", "_reduce_scatter_base")
_WEIGHT: dict[Trouble, int] = {
    "idle": 0,
    "crash": 1,
    "pending": 2,
    "lost peer": 3,
    "timeout": 4,
    "mismatch": 5,
}
"""Of several things that a rank says, the one that tells most stands."""
_MAX_NAMELESS = 64


@dataclass(slots=True)
class _Traceback:
    where: str | None = None
    operation: str | None = None
    ended: bool = False


class ErrorReader:
    def __init__(self, notes: set[str]) -> None:
        self.history: BoundedHistory[FailedAttempt] = BoundedHistory()
        self.hosts: dict[Writer, str] = {}
        self.least_world_size = 0
        self._notes = notes
        self._tracebacks: dict[Writer, _Traceback] = {}
        self._errors: dict[int, RankError] = {}
        self._nameless: list[RankError] = []
        self._accused: dict[int, int] = {}
        self._first_exit: int | None = None
        self._joined: tuple[int, int] | None = None
        self._ended_at = 0
        """The line at which a launcher last reported an end."""
        self._last_line = 0
        self._in_root_cause = False
        self._heard_watchdog = False
        self._phrases = Phrases(
            {
                r"Traceback \(most recent call last\)": self._on_traceback,
                r'File \\?"([^"]{1,300}?)\\?", line (\d{1,9}), in ([\w<>]{1,64})': self._on_frame,
                r"Timed out waiting (?P<ms>\d{1,12})ms for (?:recv|send)": self._on_timeout,
                r"Connection (?:closed|reset) by peer": self._on_connection_lost,
                r"NCCL communicator was aborted": self._on_lost_peer,
                r"op\.preamble\.length <= op\.nbytes": self._on_size_check,
                r"Application timeout caused pair closure": self._on_timeout,
                r"Horovod has been shut down": self._on_lost_peer,
                rf"Rank (?P<rank>{RANK})\] Watchdog caught collective operation timeout: "
                r"WorkNCCL\((?:SeqNum=(?P<sequence>\d{1,19}), )?OpType=(?P<operation>\w{1,40}), "
                r"(?:NumelIn=(?P<size>\d{1,19}), NumelOut=\d+, |TensorShape=\[[^\]]{0,99}\], )?"
                r"Timeout\(ms\)=(?P<ms>\d{1,12})\)": self._on_watchdog,
                rf"{_GROUP}failure detected by watchdog at work sequence id: \d+ PG status: "
                rf"last enqueued work: (?P<enqueued>{_NUMBER}),": self._on_counts,
                rf"{_GROUP}(?:Exception|Timeout|Received)[^\[\]]{{0,200}}?[Ll]ast enqueued NCCL "
                rf"work: (?P<enqueued>{_NUMBER}), last completed NCCL work: "
                rf"(?P<completed>{_NUMBER})\.": self._on_counts,
                r"\[Rank 0\]: Ranks? ([\d,\s]++)failed to pass monitoredBarrier "
                r"in (?P<ms>\d{1,12}) ms": self._on_barrier_failed,
                rf"Rank (?P<rank>{RANK}) (?:successfully reached|timed out in) "
                r"monitoredBarrier": self._on_barrier_reached,
                rf"collectives on ranks\. Rank (?P<rank>{RANK}) is running (?:inconsistent )?"
                r"collective: CollectiveFingerPrint\((?:SequenceNumber=(?P<sequence>\d{1,19}),? )?"
                r"OpType=(?P<operation>\w{1,40})"
                r"(?:\)|, TensorShape=\[(?P<size>[^\]]{0,99})\])": self._on_mismatch,
                # What this half says about the other rank's collective is often garbled.
                rf"but Rank ({RANK}) is running collective": self._on_accusation,
                rf"waiting for clients\. ({RANK})/({RANK}) clients joined": self._on_clients,
                rf"\(world_size=({RANK}), (?:num_workers_joined|worker_count)=({RANK}), "
                r"timeout": self._on_store_barrier,
                rf"is connected to ({RANK}) peer ranks": self._on_peers,
                rf"nranks ({RANK}) cudaDev": self._on_communicator,
                r"failed \(exitcode": self._on_end,
                r"srun: error": self._on_end,
                r"BAD TERMINATION": self._on_end,
                r"Root Cause \(first observed failure\)": self._on_root_cause,
                rf"host : (\S{{1,255}}?) rank : ({RANK}) \(local_rank: \d+\) "
                r"exitcode : (-?\d{1,3}) \(": self._on_exit,
            }
        )

    def read(self, line: Line) -> None:
        traceback = self._tracebacks.get(line.writer)
        if traceback and not traceback.ended and (raised := _EXCEPTION.search(line.text[:200])):
            traceback.ended = True
            self._on_exception(raised[1], line)
        self._phrases.read(line)

    def pause(self) -> None:
        """Called where lines are skipped."""
        self._phrases.forget()
        self._tracebacks.clear()

    def finish(self) -> None:
        self._close_attempt(self._last_line + 1)

    def _on_traceback(self, match: re.Match[str], line: Line) -> None:
        remember(self._tracebacks, line.writer, _Traceback())

    def _on_frame(self, match: re.Match[str], line: Line) -> None:
        if (traceback := self._tracebacks.get(line.writer)) is None:
            return
        path, number, function = match.groups()
        traceback.ended = False
        if is_user_file(path):
            traceback.where, traceback.operation = clip(f"{path}:{number}"), None
        elif "torch/autograd/" in path:
            traceback.operation = "backward"
        elif path.endswith("distributed_c10d.py"):
            traceback.operation = traceback.operation or function

    def _on_exception(self, name: str, line: Line) -> None:
        if name.endswith(("ChildFailedError", "SignalException", "ProcessRaisedException")):
            del self._tracebacks[line.writer]  # The launcher's own.
        elif line.writer is None:
            return
        elif name.startswith("torch.distributed.Dist"):
            self._record(line, "lost peer")
        else:
            self._record(line, "crash", operation=name)

    def _on_timeout(self, match: re.Match[str], line: Line) -> None:
        self._record(line, "timeout", timeout_s=_seconds(match))

    def _on_lost_peer(self, match: re.Match[str], line: Line) -> None:
        self._record(line, "lost peer")

    def _on_connection_lost(self, match: re.Match[str], line: Line) -> None:
        # Downloads lose their peers too.
        if "gloo" in match.string or "pair.cc" in match.string:
            self._record(line, "lost peer")

    def _on_size_check(self, match: re.Match[str], line: Line) -> None:
        self._notes.add(
            "Whose tensor had the wrong size: gloo aborted the receiver, which may be innocent. "
            "TORCH_DISTRIBUTED_DEBUG=DETAIL names the rank."
        )

    def _on_watchdog(self, match: re.Match[str], line: Line) -> None:
        # The message is quoted again, often with no tag, when the watchdog ends the process.
        before = match.string[: match.start()].rstrip("[ ")
        echo = before.endswith(("exception:", "what():"))
        self._heard_watchdog |= not echo
        if not (echo and self._heard_watchdog):
            self._record_collective(match, line, "timeout")

    def _on_mismatch(self, match: re.Match[str], line: Line) -> None:
        self._record_collective(match, line, "mismatch")

    def _record_collective(self, match: re.Match[str], line: Line, trouble: Trouble) -> None:
        operation = match["operation"].lower()
        self._record(
            line,
            trouble,
            _rank(match, line),
            operation=operation,
            sequence=int(match["sequence"]) if match["sequence"] else None,
            size=match["size"] if operation in _EQUAL_SIZES or trouble == "mismatch" else None,
            timeout_s=_seconds(match),
        )

    def _on_counts(self, match: re.Match[str], line: Line) -> None:
        if line.rank is None and match["group"] != "0":
            self._notes.add("Some ranks are numbered within a process group, not within the job.")
        rank = _rank(match, line)
        enqueued, completed = int(match["enqueued"]), match.groupdict().get("completed")
        counts: dict[str, Any] = {
            "group": match["group"],
            "enqueued": enqueued,
            "completed": int(completed) if completed else None,
        }
        known = self._errors.get(rank)
        if known and known.trouble == "timeout" and known.group is None:
            self._errors[rank] = replace(known, **counts)
        elif not known or known.trouble != "timeout" or known.line < self._ended_at:
            idle = counts["completed"] == enqueued
            self._record(line, "idle" if idle else "pending", rank, **counts)

    def _on_barrier_failed(self, match: re.Match[str], line: Line) -> None:
        self._record(line, "timeout", line.rank or 0, timeout_s=_seconds(match))
        if line.rank:
            return  # Another rank leads this group, so the numbers are not the job's.
        for number in re.findall(RANK, "".join(match[1].split())):
            self._accuse(int(number), line)

    def _on_barrier_reached(self, match: re.Match[str], line: Line) -> None:
        self._record(line, "timeout", _rank(match, line))

    def _on_accusation(self, match: re.Match[str], line: Line) -> None:
        self._accuse(int(match[1]), line)

    def _accuse(self, rank: int, line: Line) -> None:
        if len(self._accused) < MAX_WRITERS:
            self._accused[rank] = line.number

    def _on_clients(self, match: re.Match[str], line: Line) -> None:
        self._record(line, "timeout")
        self._joined = int(match[1]), int(match[2])

    def _on_store_barrier(self, match: re.Match[str], line: Line) -> None:
        self._record(line, "timeout")
        self._joined = int(match[2]), int(match[1])

    def _on_peers(self, match: re.Match[str], line: Line) -> None:
        self.least_world_size = max(self.least_world_size, int(match[1]) + 1)

    def _on_communicator(self, match: re.Match[str], line: Line) -> None:
        self.least_world_size = max(self.least_world_size, int(match[1]))

    def _on_end(self, match: re.Match[str], line: Line) -> None:
        self._ended_at = line.number

    def _on_root_cause(self, match: re.Match[str], line: Line) -> None:
        self._in_root_cause = True

    def _on_exit(self, match: re.Match[str], line: Line) -> None:
        rank, status = int(match[2]), int(match[3])
        remember(self.hosts, rank, clip(match[1]))
        if self._in_root_cause:
            self._in_root_cause, self._first_exit = False, rank
            # The other signals are how torchrun and the watchdog end a rank.
            fatal = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS)
            if -status in fatal and rank not in self._errors:
                cause = signal.Signals(-status).name
                self._record(line, "crash", rank, operation=cause, where=None)

    def _record(self, line: Line, trouble: Trouble, rank: int | None = None, **facts: Any) -> None:
        rank = line.writer if rank is None else rank
        if traceback := self._tracebacks.get(line.writer):
            facts = {"where": traceback.where, "operation": traceback.operation} | facts
        error = RankError(rank=rank, trouble=trouble, line=line.number, **facts)
        self._last_line = line.number
        if rank is None:
            self._nameless = [*self._nameless[1 - _MAX_NAMELESS :], error]
            return
        known = self._errors.get(rank)
        if known and known.line < self._ended_at:
            self._close_attempt(self._ended_at)
            known = None
        if known is None and len(self._errors) >= MAX_WRITERS:
            self._notes.add(f"Errors of more than {MAX_WRITERS:,} ranks: the rest were not read.")
        elif known is None or _WEIGHT[trouble] > _WEIGHT[known.trouble]:
            self._errors[rank] = error
        elif known.sequence is None and trouble == known.trouble != "crash":
            self._errors[rank] = replace(
                error, line=known.line, timeout_s=error.timeout_s or known.timeout_s
            )
        elif known.where is None and known.sequence is None and trouble != "crash":
            self._errors[rank] = replace(known, where=error.where, operation=error.operation)

    def _close_attempt(self, before: int) -> None:
        """File the errors above a line. Crashes alone, which held nobody up, are no stall."""
        errors = [
            error for error in (*self._errors.values(), *self._nameless) if error.line < before
        ]
        if any(error.trouble not in ("crash", "idle") for error in errors):
            self.history.append(
                FailedAttempt(
                    errors=tuple(errors),
                    line=min(error.line for error in errors),
                    last_line=max(error.line for error in errors),
                    accused=tuple(sorted(r for r, at in self._accused.items() if at < before)),
                    first_exit=self._first_exit,
                    joined=self._joined,
                )
            )
        self._errors = {rank: e for rank, e in self._errors.items() if e.line >= before}
        self._nameless = [error for error in self._nameless if error.line >= before]
        self._accused = {rank: at for rank, at in self._accused.items() if at >= before}
        self._first_exit = self._joined = None


def _rank(match: re.Match[str], line: Line) -> int:
    """A message gives the rank within its group, so a tag counts for more."""
    return int(match["rank"]) if line.rank is None else line.rank


def _seconds(match: re.Match[str]) -> float | None:
    milliseconds = match.groupdict().get("ms")
    return int(milliseconds) / 1000 if milliseconds else None
