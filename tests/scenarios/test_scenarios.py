"""Each scenario runs once, under its first framework; EVERY_FRAMEWORK=1 runs it under all."""

import os

import pytest

from tests.replay import recordings
from tests.scenarios.scenario import catalog


def cases():
    count = None if os.environ.get("EVERY_FRAMEWORK") else 1
    return [
        pytest.param(scenario, framework, id=f"{scenario.name}-{framework}")
        for scenario in catalog()
        if scenario.in_ci or count is None
        for framework in scenario.frameworks[:count]
    ]


@pytest.mark.parametrize(("scenario", "framework"), cases())
def test_scenario(scenario, framework, tmp_path):
    draw = scenario.draw(framework)
    with scenario.start(tmp_path, draw) as job:
        scenario.judge(job, draw)
        recordings.keep(f"{scenario.name}-{framework}", job)
