"""Finding the system programs that tests need, and waiting for conditions."""

import os
import shutil
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(sys.executable).parent
STALLWATCH = str(BIN / "stallwatch")
TOOLS = Path(os.environ.get("TEST_TOOLS_DIR", ROOT / ".tools"))
"""Where ``.ci/install`` puts the environments that pip cannot make."""

slow = pytest.mark.skipif(not os.environ.get("EVERY_FRAMEWORK"), reason="set EVERY_FRAMEWORK=1")
"""For a test that would take CI past its time. ``make bench`` runs these too."""


def missing(reason):
    """Skip for a user; in CI, where everything is installed, fail."""
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def program(name):
    """The path of a system program."""
    path = os.pathsep.join([str(BIN), os.environ["PATH"], "/usr/sbin", "/sbin"])
    return shutil.which(name, path=path) or missing(f"{name} is not installed")


def tool_environment(name):
    """The folder of an environment from ``.ci/install``, such as ``horovod-mpi``."""
    if not (TOOLS / name / "bin").is_dir():
        missing(f"the {name} environment is not installed: run .ci/install")
    return TOOLS / name


def need_root():
    if os.geteuid() != 0:
        missing("needs root")


def wait_for(condition, what, timeout=120):
    """Return the first true value of ``condition()``. The timeout only bounds a failure."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            pytest.fail(f"gave up waiting for {what() if callable(what) else what}")
        time.sleep(0.05)
    return value
