"""Recycling loses no count and no wait, while other threads write and the sidecar reads."""

import subprocess
import sys
from pathlib import Path

import pytest

from stallwatch._record import Record
from stallwatch_agent.records.reader import RecordReader


@pytest.mark.parametrize("seed", range(3))
def test_counts_and_waits_survive(seed, tmp_path):
    script = Path(__file__).with_name("recycling_rank.py")
    done = subprocess.run(
        [sys.executable, script, str(seed), tmp_path], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_a_record_that_is_first_read_during_a_revision_is_not_ready(tmp_path):
    """It would look like that of a rank that has submitted nothing and waits for nothing."""
    record = Record()
    record.publish(str(tmp_path))
    reader, answers = RecordReader(record.path), []
    record.revise(lambda: answers.append(reader.refresh()))
    answers.append(reader.refresh())
    reader.close()
    assert answers == [False, True]
