"""What the flight recorder says in the states that ``nccl_states.py`` goes through."""

import json
from pathlib import Path

from tests.support import jobs

FOLDER = Path(__file__).parent / "recorded"


def record(folder, framework, timeout=240):
    script, output = Path(__file__).parent / "nccl_states.py", folder / "states.json"
    with jobs.start(folder, script, framework, 2, [output]) as job:
        assert job.finish(timeout) == 0, job.story()
    return json.loads(output.read_text())


def recorded():
    return {path.stem: json.loads(path.read_text()) for path in sorted(FOLDER.glob("*.json"))}
