"""JAX on processes that a shell has started, and Ray Train on a local Ray."""

import contextlib
import tempfile
from dataclasses import dataclass, replace

from tests.deploy.machines import private_network
from tests.scenarios.scenario import Scenario


@dataclass(frozen=True)
class OnRay(Scenario):
    """Ray contacts outside addresses by itself, so it gets a network with no way out."""

    @contextlib.contextmanager
    def start(self, folder, draw):
        # Its sockets need a short path.
        with (
            private_network(),
            tempfile.TemporaryDirectory() as short,
            Scenario.start(replace(self, variables={"RAY_FOLDER": short}), folder, draw) as job,
        ):
            yield job


def row(make, library, fault, kind=None, *more, **answer):
    name = "_".join([library, fault, *more])
    answer = {"sizes": (2, 3, 4), "in_ci": False, **answer}
    return make(name, f"with_{library}.py", (fault, *more), kind, (library,), **answer)


def jax(*arguments, **answer):
    return row(Scenario, "jax", *arguments, **answer)


def ray(*arguments, **answer):
    return row(OnRay, "ray", *arguments, **answer)


def ends_with(**expected):
    def act(job, draw):
        assert job.finish() == 0, job.story()
        summary = job.document()["job"]
        assert {key: summary[key] for key in expected} == expected, job.story()
        assert (summary["watched"], summary["not_watched"]) == (draw.ranks, [])

    return act


def is_shown_as_queued(job, draw):
    def waits_for():
        return ((job.document() or {}).get("quiet") or {}).get("waits_for", "")

    job.wait_for(lambda: "queued" in waits_for(), "being queued")
    ends_with(steps=30)(job, draw)


MISMATCH = "collective_mismatch"
SCENARIOS = [
    jax("healthy", act=ends_with(steps=40, frameworks=["jax"]), in_ci=True),
    jax("short_shard", "uneven_batches", certainty="proven", mentions=("allgather",), in_ci=True),
    jax("short_shard", "uneven_batches", "unread", certainty="proven"),
    jax("gathers_alone", MISMATCH, certainty="proven", line="gather", in_ci=True),
    jax("other_program", MISMATCH, certainty="proven", line="other", mentions=("largest",)),
    # With four processes, Gloo aborts some of them over the sizes.
    jax("other_program", MISMATCH, "aborted", line="other", sizes=(4,)),
    jax("other_program", MISMATCH, "unread", line="other", sizes=(4,)),
    jax("aborts", "rank_failed", mentions=("SIGABRT",)),
    jax("saves_alone", MISMATCH, certainty="proven", line="save", mentions=("on every process",)),
    jax("stuck_input", "input_stall", line="input"),
    jax("stuck_input", "input_stall", "unread", line="input"),
    jax("never_joins", "startup_stall", line="before"),
    ray("healthy", act=ends_with(steps=30, attempt=0)),
    ray("restarts", act=ends_with(steps=30, attempt=1)),
    ray("is_queued", act=is_shown_as_queued),
    ray("reports_alone", MISMATCH, line="report", mentions=("is a barrier",), in_ci=True),
    ray("waits_for_a_lock", "blocked", line="lock"),
]
