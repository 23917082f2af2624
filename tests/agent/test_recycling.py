"""Recycling loses no count and no wait, while other threads write and the sidecar reads."""

import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("seed", range(3))
def test_counts_and_waits_survive(seed, tmp_path):
    script = Path(__file__).with_name("recycling_rank.py")
    done = subprocess.run(
        [sys.executable, script, str(seed), tmp_path], capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
