"""Jobs with their open incidents, the worst first, for ``status`` and the web page alike."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from stallwatch_server.document.headlines import Json, title
from stallwatch_server.text.words import name_ranks

_STATES = ("stalled", "failed", "unknown", "paused", "starting", "running", "finished")


def wasted_rank_hours(job: Json) -> float:
    """Incidents that are open together cost the same hours, so they are not added up."""
    return float(max((incident["wasted_rank_hours"] for incident in job["incidents"]), default=0))


def severity(job: Json) -> str | None:
    return job["incidents"][0]["severity"] if job["incidents"] else None


def worst_first(jobs: Iterable[Json], open_incidents: Iterable[Json]) -> list[Json]:
    """Each job gains ``incidents``, pages first. Equals keep their order."""
    by_job = defaultdict(list)
    for incident in sorted(open_incidents, key=lambda incident: incident["severity"] != "page"):
        by_job[incident["job_id"]].append(incident)

    def urgency(job: Json) -> tuple[bool, int, float]:
        if job["state"] in ("finished", "failed", "unknown"):
            return True, 0, 0
        return False, ("page", "notice", None).index(severity(job)), -wasted_rank_hours(job)

    return sorted((job | {"incidents": by_job[job["id"]]} for job in jobs), key=urgency)


def cause(incident: Json) -> str:
    """``uneven batch counts, rank 2 (acknowledged)``"""
    text = title(incident) + (f", {name_ranks(incident['ranks'])}" if incident["ranks"] else "")
    remark = "acknowledged" if incident["acknowledged_at"] else incident["held"]
    return f"{text} ({remark})" if remark else text


def count_states(jobs: Iterable[Json]) -> dict[str, int]:
    counts = Counter(job["state"] for job in jobs)
    return {state: counts[state] for state in _STATES if counts[state]}
