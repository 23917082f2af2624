"""Whether a rank that makes no steps completes anything, or only goes round in circles."""

import re
from dataclasses import dataclass

from stallwatch_agent.wire.pause import PROGRESS, Events
from stallwatch_agent.wire.process import Process
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.facts.stacks import library_calls, main_thread
from stallwatch_server.diagnosis.policy.durations import MARGIN

_A_SERIES = 3
_AWAITS_HELPERS = re.compile(
    r"^threading\.py:(join|_shutdown)$|^concurrent/futures/|^multiprocessing/pool\.py|^asyncio/",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Progress:
    events: tuple[Events, ...]
    now_s: float
    rest_s: float

    @classmethod
    def of(cls, report: RankReport, process: Process, rest_s: float) -> "Progress":
        """Other threads count only while the training thread waits for them to finish."""
        events = (*(report.pause.events if report.pause else ()), *process.events)
        if any(each.by_helper for each in events):
            is_awaited = _AWAITS_HELPERS.search(library_calls(main_thread(process)))
            events = tuple(each for each in events if is_awaited or not each.by_helper)
        return cls(events, report.quiet_s, rest_s)

    @property
    def last_s(self) -> float | None:
        """When it last completed something."""
        return max((each.last_s for each in self.events if each.kind in PROGRESS), default=None)

    @property
    def advances(self) -> list[Events]:
        """The kinds of things that it keeps completing."""
        return [each for each in self.events if each.kind in PROGRESS and self._goes_on(each)]

    @property
    def circles(self) -> list[Events]:
        """The retries and repeated lines that go on, while nothing is completed."""
        others = (each for each in self.events if each.kind not in PROGRESS)
        return [] if self.advances else [each for each in others if self._goes_on(each)]

    def _goes_on(self, events: Events) -> bool:
        # Two lines may be the first round of a heartbeat, which its second round shows.
        is_all_progress = all(each.kind in PROGRESS for each in self.events)
        if events.count < (2 if is_all_progress else _A_SERIES):
            return False
        gap_s = (events.last_s - events.first_s) / (events.count - 1)
        return self.now_s - events.last_s < max(self.rest_s, MARGIN * gap_s)
