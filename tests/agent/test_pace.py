"""The usual step, from a counter that is read four times a second."""

import pytest

from stallwatch_agent.sidecar.pace import Pace


def pace_after(steps_at, seconds):
    pace = Pace()
    for tick in range(4 * seconds):
        pace.update(int(steps_at(tick / 4)), tick / 4, 0.25)
    return pace


@pytest.mark.parametrize("step_s", [0.013, 0.27, 0.403, 0.9, 1.1, 7.3])
def test_the_usual_step_is_true(step_s):
    pace = pace_after(lambda now: now / step_s, 200)
    assert pace.current_s == pytest.approx(step_s, rel=0.02)


def test_the_usual_step_follows_a_job_that_slows_down():
    pace = pace_after(lambda now: min(now, 60) / 0.1 + max(now - 60, 0) / 0.5, 75)
    assert pace.current_s == pytest.approx(0.5, rel=0.02)
    assert pace.usual_s == pytest.approx(0.1, rel=0.02)


def test_a_pause_is_no_part_of_the_usual_step():
    pace = pace_after(lambda now: (min(now, 20) + max(now - 50, 0)) / 0.2, 55)
    assert pace.current_s == pytest.approx(0.2, rel=0.02)
