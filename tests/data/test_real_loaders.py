"""Real PyTorch training, with and without stallwatch."""

import subprocess
import sys
from pathlib import Path

from tests.support import jobs
from tests.support.tools import STALLWATCH

SCRIPT = Path(__file__).with_name("odd_training.py")


def test_training_is_bit_identical_and_its_figures_are_shown(tmp_path):
    with (
        jobs.Job(tmp_path / "bare", [sys.executable, SCRIPT], options=None) as bare,
        jobs.Job(tmp_path / "watched", [sys.executable, SCRIPT]) as watched,
    ):
        assert bare.finish() == watched.finish() == 0, watched.story()
        assert watched.stdout == bare.stdout
        assert "kept alive: True" not in bare.stdout
        assert watched.stderr.count("Warning") == bare.stderr.count("Warning")
        assert "the probe failed" not in watched.stderr
        assert "stallwatch.step: samples must be one number" in watched.stderr
        assert "stallwatch: 6 steps, 120 samples in" in watched.stderr
        (row,) = watched.document()["ranks"]

    figures = [
        (each["epoch"], each["length"], each["batches"], each["samples"], each["elements"])
        for each in row["passes"][:3]
    ]
    assert figures == [(epoch, 10, 10, 40, 240) for epoch in (1, 2, 3)]
    assert row["input_seconds"] > 0
    command = [STALLWATCH, "why", "--from", tmp_path / "watched/saved.json"]
    heading, cells = subprocess.check_output(command, text=True).split("\n\n")[1].splitlines()
    table = dict(zip(heading.split(), cells.split(), strict=False))
    assert (table["epoch"], table["batch"], table["samples"]) == ("3", "10/10", "120")
