"""Real training, with and without stallwatch."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.probe.probing import run_probed
from tests.support import jobs
from tests.support.tools import STALLWATCH, slow, tool_environment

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
    paragraphs = subprocess.check_output(command, text=True).split("\n\n")
    heading, cells = next(each for each in paragraphs if " epoch " in each).splitlines()
    table = dict(zip(heading.split(), cells.split(), strict=False))
    assert (table["epoch"], table["batch"], table["samples"]) == ("3", "10/10", "120")


@pytest.mark.parametrize(
    ("version", "source", "lengths"),
    [
        (3, "stream", (None, None)),
        pytest.param(3, "sized", (10, 10), marks=slow),
        pytest.param(2, "stream", (None, 10), marks=slow),
    ],
)
def test_the_batches_of_keras_fit_are_counted(version, source, lengths, tmp_path):
    python = tool_environment("keras3" if version == 3 else "horovod-mpi") / "bin/python"
    with jobs.Job(tmp_path, [python, SCRIPT.with_name("keras_training.py"), source]) as job:
        assert job.finish() == 0, job.story()
        assert f"Keras {version}." in job.stdout
        assert "the probe failed" not in job.stderr
        (row,) = job.document()["ranks"]
    figures = [(each["epoch"], each["length"], each["batches"]) for each in row["passes"]]
    assert figures == [(1, lengths[0], 10), (2, lengths[1], 10)]
    assert [each["samples"] for each in row["passes"]] == [40, 40]


def test_batches_are_counted_where_the_loop_takes_them(tmp_path):
    done, _ = run_probed(tmp_path, SCRIPT.with_name("wrapped_loaders.py").read_text())
    assert done.returncode == 0, done.stderr
    # Batches, length, samples, whether the loop came to the end, and what drives it.
    assert json.loads(done.stdout.splitlines()[-1]) == {
        "accelerate": [[3, 3, 12, True, "for"]],
        "accelerate, left in its last batch": [[5, 5, 20, False, "for"]],
        "accelerate, left early": [[2, 5, 8, False, "for"]],
        "accelerate, resumed": [[3, 3, 12, True, "for"]],
        "dispatched": [[4, 5, 16, False, "for"]],
        "stateful": [[2, 5, 8, False, "for"]],
        "stateful, resumed": [[3, 3, 12, True, "for"]],
        "endless": [[5, 5, 20, True, "for"]],
        "prefetching": [[2, 5, 8, False, "for"]],
        "listed": [[2, 5, 8, False, "for"]],
        "unseen": [],
        "helper thread": [[5, 5, 20, False, "other"]],
        "lightning": [[5, 5, 20, True, "other"]],
        "lightning, in a stream's last batch": [[5, None, 20, False, "other"]],
        "lightning, in a stream": [[2, None, 8, False, "other"]],
        "notes": ["the batches of Unseen: use stallwatch.track"],
    }


def test_a_loop_in_a_thread_has_its_figures(tmp_path):
    variables = {"CULPRIT": 1, "MOMENT": 0}
    with jobs.start(tmp_path, "threads.py", "torch", 2, ["slow"], variables=variables) as job:
        assert job.finish() == 0, job.story()
        assert "per rank, mostly for rank 1" in job.stderr
        document = job.document()
    held_up, slow_one = document["ranks"]
    assert held_up["waited_share"] > slow_one["waited_share"]
    assert held_up["background_waited_seconds"] > 0  # The main thread, in the last barrier.
    assert (held_up["batches"], held_up["length"]) == (30, 30)
    assert document["job"]["checkpoint_age_seconds"] is not None
