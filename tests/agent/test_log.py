"""The file behind ``--log-file``."""

import logging
import os
import re

import pytest

from stallwatch_agent.wire.log_file import start_log, swallowing

log = logging.getLogger("stallwatch_agent.test")


@pytest.fixture(autouse=True)
def loggers_are_restored(monkeypatch):
    for package in ("stallwatch_agent", "stallwatch_server", "stallwatch_cli"):
        monkeypatch.setattr(logging.getLogger(package), "handlers", [])
        monkeypatch.setattr(logging.getLogger(package), "level", logging.NOTSET)


def test_a_decision_is_logged_when_it_changes_on_one_line(tmp_path):
    start_log(tmp_path / "log", "sidecar")
    for state in ("quiet", "quiet", "moving\n\x1b[2J", "quiet"):
        log.info("rank 0 is %s", state)
    head = rf"\d{{4}}-\d\d-\d\d \d\d:\d\d:\d\d,\d{{3}} INFO sidecar\[{os.getpid()}\] rank 0 is "
    lines = (tmp_path / "log").read_text().splitlines()
    assert [re.sub(head, "", line) for line in lines] == ["quiet", r"moving\n\x1b[2J", "quiet"]
    assert (tmp_path / "log").stat().st_mode & 0o777 == 0o600


def test_a_repeated_error_is_logged_once_with_its_traceback(tmp_path):
    start_log(tmp_path / "log", "run")
    for _ in range(3):
        with swallowing(OSError, "cannot read it"):
            (tmp_path / "missing").read_text()
        with swallowing(ZeroDivisionError, "cannot divide"):
            _ = 1 / 0
    text = (tmp_path / "log").read_text()
    assert re.findall(r"WARNING \S+ (.*)\nTraceback", text) == ["cannot read it", "cannot divide"]
    assert "FileNotFoundError" in text


def test_a_file_that_cannot_be_written_is_left_alone(tmp_path, capfd):
    os.mkfifo(tmp_path / "pipe")
    for path in ("/dev/full", tmp_path / "pipe", tmp_path / "no/such/folder", tmp_path):
        start_log(path, "run")
    log.warning("something")
    assert capfd.readouterr() == ("", "")
