"""One pass over a log of any length."""

from collections.abc import Iterable
from io import BufferedReader
from typing import Any

from stallwatch_agent.logs import horovod, jax, torch
from stallwatch_agent.logs.attempts import Attempts
from stallwatch_agent.logs.blocks import read_blocks
from stallwatch_agent.logs.lines import Line, Untangler
from stallwatch_agent.wire.logs import LogReport

_CUES = tuple(cue.replace(" ", "").encode() for cue in (*horovod.CUES, *torch.CUES, *jax.CUES))


def read_log(stream: Any) -> LogReport:
    """Read a binary stream. Raises ``PackedError`` for archives other than gzip."""
    notes: set[str] = set()
    readers = _Readers(notes)
    lines = 0
    skipped: tuple[str, int] | None = None
    follows_cue = True
    # Most of a log is training output. Only the first block, those with a cue and their
    # neighbours are read line by line.
    for block in read_blocks(BufferedReader(stream), notes):
        has_cue = _has_cue(block)
        if has_cue and skipped:
            readers.read(*skipped)
        if has_cue or follows_cue or readers.horovod.in_message:
            readers.read(block, lines + 1)
            skipped = None
        else:
            if skipped:
                readers.pause(lines)
            skipped = block, lines + 1
        follows_cue = has_cue
        lines += block.count("\n")
        readers.lines = lines + (not block.endswith("\n"))
    return readers.report()


def _has_cue(block: str) -> bool:
    unwrapped = block.encode("ascii", "ignore").translate(None, b" >\r\n")
    return any(cue in unwrapped for cue in _CUES)


class _Readers:
    def __init__(self, notes: set[str]) -> None:
        self.horovod = horovod.HorovodReader(notes)
        self._attempts = Attempts(notes)
        self._torch = torch.TorchReader(self._attempts, notes)
        self._jax = jax.JaxReader(self._attempts, notes)
        self.lines = 0
        self._notes = notes
        self._untangler = Untangler()

    def read(self, block: str, first_line: int) -> None:
        self._share(self._untangler.split(block, first_line))

    def pause(self, line: int) -> None:
        self._share(self._untangler.flush(line))
        self.horovod.pause()
        self._torch.pause()
        self._jax.pause()

    def _share(self, lines: Iterable[Line]) -> None:
        for line in lines:
            self.horovod.read(line)
            self._torch.read(line)
            self._jax.read(line)

    def report(self) -> LogReport:
        self.pause(self.lines)
        self._attempts.finish()
        hosts = {rank: host for rank, host in self._torch.hosts.items() if rank is not None}
        return LogReport(
            lines=self.lines,
            warnings=tuple(self.horovod.history.items),
            failures=tuple(self._attempts.history.items),
            left_out=self.horovod.history.left_out + self._attempts.history.left_out,
            ranks_seen=tuple(sorted(self._untangler.ranks_seen | hosts.keys())),
            least_world_size=self._torch.least_world_size,
            hides_repeats=self._torch.hides_repeats,
            hosts=tuple(sorted(hosts.items())),
            notes=tuple(sorted(self._notes)),
        )
