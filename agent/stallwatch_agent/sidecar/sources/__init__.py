"""Gathers a node's evidence. Each module here is a source, with ``observe() -> list[Reading]``."""

import importlib
import logging
import pkgutil
import threading
import time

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


class _Source:
    """Runs one source on a thread of its own, so that its fault or delay costs only itself."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.thread = threading.Thread()
        self._asked_at = 0.0
        self._answer = SourceEvidence(unseen="it has not answered yet"), time.monotonic()

    def ask(self) -> None:
        if not self.thread.is_alive():
            self._asked_at = time.monotonic()
            self.thread = threading.Thread(target=self._observe, daemon=True)
            with swallowing(RuntimeError, f"no thread is left for the source {self.name}"):
                self.thread.start()

    def _observe(self) -> None:
        try:
            readings = importlib.import_module(f"{__name__}.{self.name}").observe()
            # A reading that does not fit would have the server refuse the whole report.
            found = msgspec.json.decode(
                msgspec.json.encode({"readings": readings}), type=SourceEvidence
            )
        except SourceOff as reason:
            found = SourceEvidence(unseen=clip(f"it is off: {reason}", MAX_TEXT))
        except Exception as error:
            _log.warning("the source %s failed", self.name, exc_info=True)
            found = SourceEvidence(unseen=f"it failed with {type(error).__name__}")
        self._answer = found, self._asked_at

    def latest(self, now: float) -> SourceEvidence:
        if self.thread.is_alive() and now - self._asked_at > _DEADLINE_S:
            return SourceEvidence(unseen=f"it has not answered within {_DEADLINE_S:g} s")
        found, asked_at = self._answer
        return msgspec.structs.replace(found, age_s=round(max(now - asked_at, 0), 1))


class Sources:
    def __init__(self) -> None:
        self._sources = [_Source(module.name) for module in pkgutil.iter_modules(__path__)]

    def gather(self) -> dict[str, SourceEvidence]:
        for source in self._sources:
            source.ask()
        until = time.monotonic() + _AWAITED_S
        for source in self._sources:
            if source.thread.is_alive():
                source.thread.join(max(until - time.monotonic(), 0))
        return {source.name: source.latest(time.monotonic()) for source in self._sources}
