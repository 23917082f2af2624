"""Replays what the sidecar reported while the jobs of ``test_nccl.py`` ran on a GPU.

Each line of a recording is a time and a report. ``flight_recorder.json`` names the versions.
"""

import gzip
from pathlib import Path

import msgspec
import pytest

from stallwatch_agent.wire.report import Report
from stallwatch_server.diagnosis.engine import diagnose
from stallwatch_server.diagnosis.model import Options
from stallwatch_server.jobs.state import JobState

PAGES = {
    "fewer_batches_then_barrier": {("uneven_batches", 1)},
    "collective_on_one_rank": {("collective_mismatch", 1)},
    "waits_for_a_lock": {("blocked", 1)},
    "raises": {("rank_failed", 1)},
    "one_rank_works_while_the_rest_wait": set(),
    "pipeline_with_a_slow_stage": set(),
    "slow_first_connection": set(),
}


@pytest.mark.parametrize("name", PAGES)
def test_the_pages_of_a_recorded_job(name):
    with gzip.open(Path(__file__).parent / f"recorded/{name}.jsonl.gz") as lines:
        recording = [msgspec.json.decode(line, type=tuple[float, Report]) for line in lines]
    info = recording[0][1].job
    state, options, pages = JobState(name, info), Options().chosen_by(info.options), set()
    for now, report in recording:
        state.apply(report, now)
        findings = diagnose(state.view(), now, options).findings
        pages.update((each.kind, *each.ranks) for each in findings if each.severity == "page")
    assert pages == PAGES[name]
