"""How long this job has paused at each place before, on any of its ranks."""

from collections import defaultdict

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.model import Job
from stallwatch_server.diagnosis.policy.thresholds import Thresholds


class UsualPauses:
    def __init__(self, job: Job, thresholds: Thresholds) -> None:
        self._idle_s: defaultdict[str, float] = defaultdict(float)
        self._lasted_s: defaultdict[str, float] = defaultdict(float)
        pauses = (rank.report.pause for rank in job.ranks.values())
        for known in (each for pause in pauses if pause for each in pause.earlier):
            place = known.place
            self._idle_s[place] = max(self._idle_s[place], thresholds.usual_idle_s(known))
            self._lasted_s[place] = max(self._lasted_s[place], known.lasted_s)

    def idle_s(self, report: RankReport) -> float:
        """For how long ranks usually idle where this one is."""
        return _longest(self._idle_s, report)

    def lasted_s(self, report: RankReport) -> float:
        """The longest stay there that a rank has come back from, at work or idle."""
        return _longest(self._lasted_s, report)


def _longest(by_place: dict[str, float], report: RankReport) -> float:
    places = report.pause.places if report.pause else ()
    return max((by_place.get(place, 0.0) for place in places), default=0.0)
