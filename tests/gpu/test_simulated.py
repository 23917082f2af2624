"""The scenarios of the host's backends, on the simulated device.

Each is recorded under one generation of the backend, in turn. CI replays all, and runs half.
EVERY_FRAMEWORK=1 runs each under every generation.
"""

import os

import pytest

from tests.gpu.scenarios import FROM_THE_HOST, WITH_A_RECORDER
from tests.replay import recordings


def cases():
    for turn, scenario in enumerate(FROM_THE_HOST):
        lap, generation = divmod(turn, len(WITH_A_RECORDER))
        is_run = scenario.in_ci and (lap % 2 == 0 or bool(os.environ.get("RECORD")))
        own = [WITH_A_RECORDER[generation]] * is_run
        for framework in WITH_A_RECORDER if os.environ.get("EVERY_FRAMEWORK") else own:
            yield pytest.param(scenario, framework, id=f"{scenario.name}-{framework}")


@pytest.mark.parametrize(("scenario", "framework"), list(cases()))
def test_scenario(scenario, framework, tmp_path):
    draw = scenario.draw(framework)
    with scenario.start(tmp_path, draw) as job:
        scenario.judge(job, draw)
        recordings.keep(f"{scenario.name}-{framework}", job)
