"""Holds equal parts of reports once. They are most of a hung job's memory."""

from msgspec.structs import force_setattr

from stallwatch_agent.wire.process import Stack
from stallwatch_agent.wire.report import RankReport

_STACKS_KEPT = 256


class Interner:
    """Replaces parts of a report by equal ones, so that it stays as good as frozen."""

    def __init__(self) -> None:
        self._stacks: dict[Stack, Stack] = {}

    def intern(self, report: RankReport, earlier: RankReport) -> None:
        if report.progress == earlier.progress and report.data == earlier.data:
            force_setattr(report, "data", earlier.data)
        if process := report.process:
            if len(self._stacks) > _STACKS_KEPT:
                self._stacks.clear()
            for member in (process, *process.relatives):
                for thread in member.threads:
                    if stack := thread.stack:
                        force_setattr(thread, "stack", self._stacks.setdefault(stack, stack))
