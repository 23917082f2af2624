"""Plays scenarios outside pytest, and keeps what came of each."""

import contextlib
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from tests.scenarios.scenario import Draw, Scenario


@dataclass
class Result:
    scenario: Scenario
    draw: Draw
    error: str | None = None
    has_paged: bool = False
    proven_after_s: float | None = None
    """From the last call of any rank to the webhook, where the job hung and that was proven."""

    def __str__(self):
        draw = self.draw
        return (
            f"{self.scenario.name} ({draw.framework}, {draw.ranks} ranks, "
            f"culprit {draw.culprit}, moment {draw.moment})"
        )


def random_draw(scenario, chance):
    framework, ranks = chance.choice(scenario.frameworks), chance.choice(scenario.sizes)
    return scenario.draw(framework, ranks, chance.randrange(ranks), chance.randint(3, 9))


def last_call(folder):
    return max((float(path.read_text() or 0) for path in folder.glob("last-call-*")), default=None)


def play(scenario, draw):
    timed = replace(scenario, variables={**scenario.variables, "NOTE_TIMES": "1"})
    result = Result(scenario, draw)
    with tempfile.TemporaryDirectory() as folder, timed.start(Path(folder), draw) as job:
        try:
            incident = timed.play(job, draw)
            if scenario.kind:
                timed.check(job, draw, incident)
        except (AssertionError, pytest.fail.Exception) as error:
            result.error = str(error) or job.story()
        result.has_paged = bool(job.pages())
        page = job.pages()[0] if result.has_paged else {}
        if page.get("certainty") == "proven" and (hung_at := last_call(job.folder)):
            result.proven_after_s = job.inbox.taken[0].at - hung_at
    if result.error:
        print(f"wrong: {result}\n{result.error}\n", file=sys.stderr, flush=True)
    return result


@contextlib.contextmanager
def spinning(count):
    """Keeps that many processes busy."""
    spinners = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for spinner in spinners:
            spinner.kill()
            spinner.wait()
