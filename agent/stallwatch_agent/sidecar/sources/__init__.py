"""Gathers a node's evidence. Each module here is a source, with a function ``observe``.

A source is asked once a rank is quiet. One that sets ``EVERY_S`` is also asked that often, and is
in every report, until it is off.
"""

import importlib
import logging
import math
import pkgutil
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from stallwatch_agent.wire.base import MAX_TEXT, clip
from stallwatch_agent.wire.evidence import SourceEvidence
from stallwatch_agent.wire.log_file import swallowing

_log = logging.getLogger(__name__)
_AWAITED_S = 0.05
"""A slower answer goes with the next report."""
_DEADLINE_S = 5.0


class SourceOff(Exception):
    """This node has nothing for the source to read. The message says why."""


class RankView(NamedTuple):
    """What a source is told of a rank."""

    number: int
    world_size: int
    pid: int
    own_pid: int
    """The one that it knows itself by, which differs in a container."""
    quiet_s: float
    gpu: str = ""
    """A UUID, if the probe knows it."""
    ras_address: str = ""


Ranks = Callable[[], list[RankView]]


class _Source:
    """Runs one source on a thread of its own, so that its fault or delay costs only itself."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.thread = threading.Thread()
        self.every_s = 0.0
        """Unknown until it has been asked once."""
        self.asked_at = -math.inf
        self.answer = SourceEvidence(unseen="it has not answered yet"), time.monotonic()

    def ask(self, ranks: Ranks) -> None:
        if not self.thread.is_alive():
            self.asked_at = time.monotonic()
            self.thread = threading.Thread(target=self._observe, args=(ranks(),), daemon=True)
            with swallowing(RuntimeError, f"no thread is left for the source {self.name}"):
                self.thread.start()

    def _observe(self, ranks: list[RankView]) -> None:
        self.every_s = self.every_s or math.inf
        try:
            module = importlib.import_module(f"{__name__}.{self.name}")
            self.every_s = getattr(module, "EVERY_S", math.inf)
            # An answer that does not fit would have the server refuse the whole report.
            encoded = msgspec.json.encode(module.observe(ranks))
            found = msgspec.json.decode(encoded, type=SourceEvidence)
        except SourceOff as reason:
            found = SourceEvidence(unseen=clip(f"it is off: {reason}", MAX_TEXT))
            self.every_s = math.inf
        except Exception as error:
            _log.warning("the source %s failed", self.name, exc_info=True)
            found = SourceEvidence(unseen=f"it failed with {type(error).__name__}")
        self.answer = found, self.asked_at

    def latest(self, now: float) -> SourceEvidence:
        found, asked_at = self.answer
        if self.thread.is_alive() and now - self.asked_at > _DEADLINE_S:
            return SourceEvidence(unseen=f"it has not answered within {_DEADLINE_S:g} s")
        return msgspec.structs.replace(found, age_s=round(found.age_s + max(now - asked_at, 0), 1))


class Sources:
    def __init__(self) -> None:
        self._sources = [_Source(module.name) for module in pkgutil.iter_modules(__path__)]

    def keep_watch(self, ranks: Ranks) -> None:
        for source in self._sources:
            if time.monotonic() - source.asked_at >= source.every_s:
                source.ask(ranks)

    def news(self) -> set[tuple[str, str, int]]:
        """Name the errors of GPUs, of which a new one is worth a report at once."""
        gpus = (gpu for source in self._sources for gpu in source.answer[0].gpus)
        return {(gpu.uuid, error.kind, error.code) for gpu in gpus for error in gpu.errors}

    def gather(self, ranks: Ranks, is_quiet: bool) -> dict[str, SourceEvidence]:
        if not is_quiet:
            now = time.monotonic()
            return {s.name: s.latest(now) for s in self._sources if 0 < s.every_s < math.inf}
        for source in self._sources:
            source.ask(ranks)
        until = time.monotonic() + _AWAITED_S
        for source in self._sources:
            if source.thread.is_alive():
                source.thread.join(max(until - time.monotonic(), 0))
        return {source.name: source.latest(time.monotonic()) for source in self._sources}
