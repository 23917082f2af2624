"""The scenarios of the host's backends, on the simulated device.

Each runs under one generation of the backend, in turn. EVERY_FRAMEWORK=1 runs it under all.
"""

import os

import pytest

from tests.gpu.scenarios import FROM_THE_HOST, WITH_A_RECORDER
from tests.replay import recordings


def cases():
    for turn, scenario in enumerate(FROM_THE_HOST):
        own = [WITH_A_RECORDER[turn % len(WITH_A_RECORDER)]] * scenario.in_ci
        for framework in WITH_A_RECORDER if os.environ.get("EVERY_FRAMEWORK") else own:
            yield pytest.param(scenario, framework, id=f"{scenario.name}-{framework}")


@pytest.mark.parametrize(("scenario", "framework"), list(cases()))
def test_scenario(scenario, framework, tmp_path):
    draw = scenario.draw(framework)
    with scenario.start(tmp_path, draw) as job:
        scenario.judge(job, draw)
        recordings.keep(f"{scenario.name}-{framework}", job)
