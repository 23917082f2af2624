"""Reads the errors with which PyTorch's ranks give up, and what their launchers add."""

import re
import signal
from typing import Any

from msgspec.structs import replace

from stallwatch_agent.logs.attempts import Attempts
from stallwatch_agent.logs.frames import MAX_DEPTH, frame_at
from stallwatch_agent.logs.lines import MAX_WRITERS, RANK, Line, Phrases, Writer, remember
from stallwatch_agent.logs.tracebacks import Tracebacks
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.logs import Accusation, Charge, RankError, Trouble

CUES = (
    *(
        "Traceback (",
        "Timed out",
        "has timed out",
        "by peer",
        "Watchdog",
        "enqueued",
        "monitoredBarrier",
    ),
    *("on ranks.", "exitcode", "srun: error", "BAD TERM", "peer ranks", "nranks"),
    *("Horovod has", "was aborted", "op.nbytes", "pair closure", "WorkNCCL", "ncclUniqueId"),
    *("Socket Timeout", "wait timeout", "best knowledge", "RemoteError", "RendezvousTimeout"),
    *("any network address", "remote process"),
)

_NUMBER = r"-?\d{1,20}"
_RANKS = r"([\d,\s]++)"
_GROUP = (
    r"\[PG (?:ID \d+ PG GUID )?(?P<group>\w{1,64}?) (?:\([^()]{0,64}\))? "
    rf"Rank (?P<rank>{RANK})\] "
)
_WORK = (
    r"WorkNCCL\((?:SeqNum=(?P<sequence>\d{1,20}), )?(?:\.\.\., |…, )?"
    r"OpType=(?P<operation>\w{1,40}),"
)
_FINGERPRINT = (
    rf"Rank (?P<rank>{RANK}) is running (?:inconsistent )?collective: CollectiveFingerPrint\("
    r"(?:SequenceNumber=(?P<sequence>\d{1,20}),? )?OpType=(?P<operation>\w{1,40}) "
    r"(?:\)|, TensorShape=\[(?P<size>[^\]]{0,99})\])"
)
_EQUAL_SIZES = re.compile(r"_?(allreduce|broadcast|reduce(_scatter)?|(all)?gather)(_base)?")
_JAX_GAVE_UP = re.compile(
    r"(?:Xla|Jax)RuntimeError: (?:DEADLINE|UNAVAILABLE|INTERNAL: (?:Get|Shut))"
)
_SPREADS = re.compile("allgather|reduce_scatter")


class TorchReader:
    def __init__(self, attempts: Attempts, notes: set[str]) -> None:
        self.hosts: dict[Writer, str] = {}
        self.least_world_size = 0
        self.hides_repeats = False
        self._attempts = attempts
        self._notes = notes
        self._tracebacks = Tracebacks()
        self._latest: dict[Writer, RankError] = {}
        """Each writer's latest collective, which the next phrases say more about."""
        self._timed_out: set[tuple[int | None, int | None]] = set()
        self._in_root_cause = False
        self._phrases = Phrases(
            {
                # Gloo, and the store.
                r"Timed out waiting (?P<ms>\d{1,12})ms for (?:recv|send)": self._on_timeout,
                r"Application timeout caused pair closure": self._on_timeout,
                r"Socket Timeout": self._on_timeout,
                r"wait timeout after (?P<ms>\d{1,12})ms": self._on_timeout,
                r"Connection (?:closed|reset) by peer": self._on_connection_lost,
                r"op\.preamble\.length <= op\.nbytes": self._on_size_check,
                rf"Ranks? {_RANKS}failed to pass monitoredBarrier"
                r"(?: in (?P<ms>\d{1,12}) ms)?": self._on_barrier_failed,
                rf"Rank (?P<rank>{RANK}) (?:(?P<asks>successfully reached)|timed out in) "
                r"monitoredBarrier": self._on_barrier_reached,
                # NCCL. A pasted line may be cut anywhere, so each part counts by itself.
                rf"Rank (?P<rank>{RANK})\] (?:(?:Watchdog c|C)aught collective operation timeout:"
                rf"|Work) {_WORK}": self._on_watchdog,
                _WORK: self._on_watchdog,
                r"NumelIn=(?P<size>\d{1,20}),": self._on_size,
                r"NumelOut=(?P<size>\d{1,20}),": self._on_output_size,
                r"Timeout\(ms\)=(?P<ms>\d{1,12})\)(?: ran for (?P<ran>\d{1,12}))?": self._on_limit,
                r"#(\d{1,3}) ([\w<>]{1,64}?) from (\S{1,300}?\.py):(\d{1,9})": self._on_frame,
                r"Some NCCL operations have failed": self._on_aftermath,
                r"watchdog (?:got stuck|thread terminated)": self._on_aftermath,
                r"NCCL communicator was aborted": self._on_lost_peer,
                r"ncclRemoteError": self._on_lost_peer,
                # NCCL's own words for that error, which XLA and other libraries pass on.
                r"remote process exited or there was a network error": self._on_lost_peer,
                r"Horovod has been shut down": self._on_lost_peer,
                rf"{_GROUP}failure detected by watchdog at work sequence id: (?P<sequence>\d+) "
                rf"PG status: last enqueued work: (?P<enqueued>{_NUMBER}),": self._on_counts,
                rf"{_GROUP}(?:Exception|Timeout|Received)[^\[\]]{{0,200}}?[Ll]ast enqueued NCCL "
                rf"work: (?P<enqueued>{_NUMBER}), last completed NCCL work: "
                rf"(?P<completed>{_NUMBER})\.": self._on_counts,
                rf"\[(?P<rank>{RANK})\] is setting up NCCL communicator and retr\w+? "
                r"ncclUniqueId from \[0\]": self._on_no_communicator,
                # TORCH_NCCL_DESYNC_DEBUG and TORCH_DISTRIBUTED_DEBUG=DETAIL.
                rf"\[{_RANKS}\] (?:finished collective #\d+, but didn't join|are the lagging "
                r"ranks)": self._on_desync,
                rf"on ranks\. {_FINGERPRINT}": self._on_mismatch,
                rf"but {_FINGERPRINT}": self._on_other_side,
                r"TensorDtypes=(\w{1,40}),": self._on_type,
                rf"but Rank (?P<rank>{RANK}) is running collective: [A-Z]{{2}}": self._on_named,
                r"DDP expects same model across all ranks": self._on_other_model,
                # Start-up.
                rf"waiting for clients\. (?P<came>{RANK})/(?P<of>{RANK}) clients": self._on_joining,
                rf"for key: \S{{1,99}}? \(world_size=(?P<of>{RANK}), "
                rf"(?:num_workers_joined|worker_count)=(?P<came>{RANK}), timeout": self._on_joining,
                # A failure for one address alone is common in healthy jobs.
                r"client socket has (?:timed out after \d+m?s while trying to connect to"
                r"|failed to connect to any network address of) "
                r"\((?P<host>[\w.:-]{1,255}), (?P<port>\d{1,5})\)": self._on_joining,
                r"RendezvousTimeoutError": self._on_joining,
                rf"is connected to ({RANK}) peer ranks": self._on_peers,
                rf"nranks ({RANK}) cudaDev": self._on_communicator,
                # Launchers.
                r"failed \(exitcode": self._on_end,
                r"srun: error": self._on_end,
                r"BAD TERMINATION": self._on_end,
                r"repeated \d+x across cluster": self._on_repeats,
                r"Root Cause \(first observed failure\)": self._on_root_cause,
                rf"host : (\S{{1,255}}?) rank : ({RANK}) \(local_rank: \d+\) "
                r"exitcode : (-?\d{1,3}) \(": self._on_exit,
            }
        )

    def read(self, line: Line) -> None:
        if (raised := self._tracebacks.read(line)) and line.writer is not None:
            self._on_exception(raised, line)
        self._phrases.read(line)

    def pause(self) -> None:
        """Called where lines are skipped."""
        self._phrases.forget()
        self._tracebacks.forget()
        self._latest.clear()

    def _on_exception(self, name: str, line: Line) -> None:
        if name == "KeyboardInterrupt":
            traceback = self._tracebacks.of.get(line.writer)
            self._record(line, "pending" if traceback and traceback.operation else "interrupted")
        elif name.startswith("torch.distributed.Dist"):
            self._record(line, "lost peer")
        elif not _JAX_GAVE_UP.search(line.text):
            self._record(line, "crash", operation=name)

    def _on_timeout(self, match: re.Match[str], line: Line) -> None:
        error = self._record(line, "timeout", timeout_s=_seconds(match))
        if error.operation == "init_process_group":
            self._accuse(line, "joining")

    def _on_lost_peer(self, match: re.Match[str], line: Line) -> None:
        self._record(line, "lost peer")

    def _on_connection_lost(self, match: re.Match[str], line: Line) -> None:
        # Downloads lose their peers too.
        traceback = self._tracebacks.of.get(line.writer)
        is_torchs = "gloo" in match.string or "pair.cc" in match.string
        if is_torchs or (traceback and traceback.operation and "Errno" not in match.string):
            self._record(line, "lost peer")

    def _on_size_check(self, match: re.Match[str], line: Line) -> None:
        self._notes.add(
            "Whose tensor had the wrong size: gloo aborted the receiver, which may be innocent. "
            "TORCH_DISTRIBUTED_DEBUG=DETAIL names the rank."
        )

    def _on_barrier_failed(self, match: re.Match[str], line: Line) -> None:
        self._record(line, "timeout", line.rank or 0, timeout_s=_seconds(match))
        if not line.rank:  # Else another rank leads this group, and the numbers are not the job's.
            self._accuse(line, "monitored barrier", _numbers(match[1]))

    def _on_barrier_reached(self, match: re.Match[str], line: Line) -> None:
        rank = _rank(match, line)
        self._record(line, "timeout", rank, operation="monitored_barrier")
        if match["asks"] and rank == int(match["rank"]):
            self._accuse(line, "no answer", (0,))

    def _on_watchdog(self, match: re.Match[str], line: Line) -> None:
        number = match.groupdict().get("rank")
        member, facts = int(number) if number else None, _collective(match)
        self._latest.pop(line.writer, None)
        # The message is quoted again, often with no tag, when the watchdog ends the process.
        if line.rank is None and (member, facts["sequence"]) in self._timed_out:
            return
        if len(self._timed_out) < 1 << 16:
            self._timed_out.add((member, facts["sequence"]))
        rank = member if line.rank is None else line.rank
        error = self._record(line, "timeout", rank, **facts, member=member, stack=())
        remember(self._latest, line.writer, error)

    def _on_size(self, match: re.Match[str], line: Line) -> None:
        latest = self._latest.get(line.writer)
        if latest and _EQUAL_SIZES.fullmatch(latest.operation or "") and len(match["size"]) < 20:
            self._amend(line, size=match["size"])

    def _on_output_size(self, match: re.Match[str], line: Line) -> None:
        """The sizes of a gather or a scatter tell how many ranks its group has."""
        latest = self._latest.get(line.writer)
        size = latest.size if latest and _SPREADS.search(latest.operation or "") else None
        if size and size.isdecimal():
            part, whole = sorted((int(size), int(match["size"])))
            if part and not whole % part and whole // part <= MAX_WRITERS:
                self.least_world_size = max(self.least_world_size, whole // part)

    def _on_limit(self, match: re.Match[str], line: Line) -> None:
        # Some versions print the limit in seconds.
        is_in_seconds = int(match["ran"] or 0) // 1000 >= int(match["ms"]) > 0
        self._amend(line, timeout_s=int(match["ms"]) if is_in_seconds else _seconds(match))

    def _on_frame(self, match: re.Match[str], line: Line) -> None:
        """Add a frame of the stack that Flight Recorder kept for the failed collective."""
        latest = self._latest.get(line.writer)
        if latest and len(latest.stack) == int(match[1]) < MAX_DEPTH:
            self._amend(line, stack=(*latest.stack, frame_at(match[3], int(match[4]), match[2])))

    def _amend(self, line: Line, **facts: Any) -> None:
        if latest := self._latest.get(line.writer):
            self._latest[line.writer] = replace(latest, **facts)
            self._attempts.amend(latest, **facts)

    def _on_aftermath(self, match: re.Match[str], line: Line) -> None:
        """Note that a rank has given up, although the excerpt may lack the line that says where."""
        if line.rank is not None:
            self._record(line, "pending", stack=(), operation=None)

    def _on_counts(self, match: re.Match[str], line: Line) -> None:
        if line.rank is None and match["group"] != "0":
            self._notes.add("Some ranks are numbered within a process group, not within the job.")
        rank, said = _rank(match, line), match.groupdict()
        enqueued, completed = int(said["enqueued"]), said.get("completed")
        counts: dict[str, Any] = {
            "group": said["group"],
            "enqueued": enqueued,
            "completed": int(completed) if completed else None,
        }
        known = self._attempts.errors.get(rank)
        if known and known.trouble == "timeout" and known.line >= self._attempts.ended_at:
            # A signal to dump always comes with the default group's counts.
            if known.group is None and "Received" not in match[0]:
                self._attempts.amend(known, **counts)
        elif said.get("sequence"):
            self._record(line, "timeout", rank, sequence=int(said["sequence"]), **counts)
        elif "this local rank" in match[0] and counts["completed"] == enqueued:
            self._record(line, "pending", rank)  # It timed out in another group.
        else:
            idle = counts["completed"] == enqueued
            self._record(line, "idle" if idle else "pending", rank, **counts)
        if sender := re.search(rf"timeout\s*from\s*rank\s*({RANK})", match[0]):
            self._record(line, "pending", int(sender[1]), stack=(), operation=None)

    def _on_no_communicator(self, match: re.Match[str], line: Line) -> None:
        rank = _rank(match, line)
        self._record(line, "timeout", rank)
        if rank == int(match["rank"]):
            self._accuse(line, "no communicator", (0,))

    def _on_desync(self, match: re.Match[str], line: Line) -> None:
        self._record(line, "pending")
        self._accuse(line, "never enqueued", _numbers(match[1]))

    def _on_mismatch(self, match: re.Match[str], line: Line) -> None:
        error = self._record(line, "mismatch", _rank(match, line), **_collective(match))
        remember(self._latest, line.writer, error)

    def _on_type(self, match: re.Match[str], line: Line) -> None:
        if line.writer in self._latest and self._latest[line.writer].trouble == "mismatch":
            self._amend(line, dtype=match[1])

    def _on_other_side(self, match: re.Match[str], line: Line) -> None:
        self._on_named(match, line)
        # Without a shape, what this half says about the other rank's collective is often garbled.
        rank = int(match["rank"])
        if match["size"] is not None and rank not in self._attempts.errors:
            error = self._record(line, "mismatch", rank, **_collective(match), stack=())
            remember(self._latest, line.writer, error)

    def _on_named(self, match: re.Match[str], line: Line) -> None:
        self._latest.pop(line.writer, None)
        self._accuse(line, "mismatch", (int(match["rank"]),))

    def _on_other_model(self, match: re.Match[str], line: Line) -> None:
        """The counts that this error gives are rubbish after a timeout, so it blames nobody."""
        self._record(line, "pending")

    def _on_joining(self, match: re.Match[str], line: Line) -> None:
        said = match.groupdict()
        self._record(line, "timeout")
        arrived = (int(said["came"]), int(said["of"])) if "of" in said else None
        address = clip(f"{said['host']}:{said['port']}") if "host" in said else ""
        self._accuse(line, "joining", subject=address, arrived=arrived)

    def _on_peers(self, match: re.Match[str], line: Line) -> None:
        self.least_world_size = max(self.least_world_size, int(match[1]) + 1)

    def _on_communicator(self, match: re.Match[str], line: Line) -> None:
        self.least_world_size = max(self.least_world_size, int(match[1]))

    def _on_end(self, match: re.Match[str], line: Line) -> None:
        self._attempts.ended_at = line.number

    def _on_repeats(self, match: re.Match[str], line: Line) -> None:
        self.hides_repeats = True

    def _on_root_cause(self, match: re.Match[str], line: Line) -> None:
        self._in_root_cause = True

    def _on_exit(self, match: re.Match[str], line: Line) -> None:
        rank, status = int(match[2]), int(match[3])
        remember(self.hosts, rank, clip(match[1]))
        if self._in_root_cause:
            self._in_root_cause, self._attempts.first_exit = False, rank
            # The other signals are how torchrun and the watchdog end a rank.
            fatal = (signal.SIGKILL, signal.SIGSEGV, signal.SIGBUS)
            if -status in fatal and rank not in self._attempts.errors:
                self._record(line, "crash", rank, operation=signal.Signals(-status).name, stack=())

    def _accuse(
        self, line: Line, charge: Charge, ranks: tuple[int, ...] = (), **facts: Any
    ) -> None:
        self._attempts.accuse(Accusation(charge=charge, ranks=ranks, line=line.number, **facts))

    def _record(
        self, line: Line, trouble: Trouble, rank: int | None = None, **facts: Any
    ) -> RankError:
        if traceback := self._tracebacks.of.get(line.writer):
            stack = tuple(reversed(traceback.frames))
            facts = {"stack": stack, "operation": traceback.operation} | facts
        rank = line.writer if rank is None else rank
        error = RankError(rank=rank, trouble=trouble, line=line.number, **facts)
        self._attempts.record(error)
        return error


def _collective(match: re.Match[str]) -> dict[str, Any]:
    said = match.groupdict()
    size = said.get("size")
    return {
        "operation": said["operation"].lower(),
        "sequence": int(said["sequence"]) if said["sequence"] else None,
        "size": None if size is None else f"[{', '.join(''.join(size.split()).split(','))}]",
    }


def _rank(match: re.Match[str], line: Line) -> int:
    """A message gives the rank within its group, so a tag counts for more."""
    return int(match["rank"]) if line.rank is None else line.rank


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(RANK, "".join(text.split()))))


def _seconds(match: re.Match[str]) -> float | None:
    milliseconds = match.groupdict().get("ms")
    return int(milliseconds) / 1000 if milliseconds else None
