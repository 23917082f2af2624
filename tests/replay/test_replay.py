"""Recorded jobs get the verdicts that they got before, and those are the right ones.

``make verdicts`` renews the verdicts after a change that is meant to alter them, and
``make recordings`` runs the jobs again.
"""

import dataclasses
import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from stallwatch_server.diagnosis.model import Options
from stallwatch_server.diagnosis.policy.orders import ranks_to_pause
from stallwatch_server.incidents.describe import incident_from
from tests.replay import recordings
from tests.scenarios.rows.gpus import Aborted
from tests.scenarios.scenario import catalog

GOLDEN = json.loads(recordings.VERDICTS.read_text())
CUT_SHORT = ["ddp_with_uneven_batches-torch-nccl"]
"""Recorded only while NCCL made its first connection, which is no stall."""
SCENARIOS = {scenario.name: scenario for scenario in catalog()}


def test_every_scenario_is_recorded():
    assert {name.partition("-")[0] for name in recordings.names()} == SCENARIOS.keys()
    assert list(GOLDEN) == recordings.names()


@pytest.mark.parametrize("name", GOLDEN)
def test_the_verdicts_are_unchanged(name):
    assert recordings.verdicts(name) == GOLDEN[name]


@pytest.mark.parametrize("name", GOLDEN)
def test_the_verdict_is_the_scenarios_answer(name):
    scenario_name, _, framework = name.partition("-")
    scenario = SCENARIOS[scenario_name]
    ranks = [rank for _, report in recordings.reports(name) for rank in report.ranks]
    is_real_gpu = framework == "torch-nccl"
    draw = scenario.draw(framework, ranks[-1].world_size if is_real_gpu else None)
    found = [(job, f) for job, diagnosis in recordings.play(name) for f in diagnosis.findings]
    pages = [(job, finding) for job, finding in found if finding.severity == "page"]
    if is_real_gpu and not any(rank.device for rank in ranks):  # That probe could prove nothing.
        scenario = dataclasses.replace(scenario, certainty=None)
    if name in CUT_SHORT or not scenario.kind or scenario.severity == "notice":
        assert not pages
    if name in CUT_SHORT or not scenario.kind:
        return
    answer = scenario.kind, tuple(scenario.blamed(draw))
    notices = [(job, each) for job, each in found if (each.kind, each.ranks) == answer]
    job, finding = pages[-1 if isinstance(scenario, Aborted) else 0] if pages else notices[-1]
    assert finding.severity == scenario.severity
    incident = incident_from(finding, job, datetime.now(UTC)).model_dump(mode="json")
    scenario.check(SimpleNamespace(story=str), draw, incident)


@pytest.mark.parametrize("name", [n for n in GOLDEN if not SCENARIOS[n.partition("-")[0]].kind])
def test_no_healthy_job_is_paused_for_native_stacks(name):
    assert not any(ranks_to_pause(diagnosis) for _, diagnosis in recordings.play(name, Options()))
