"""What a real process writes to ``STALLWATCH_LOG_FILE``."""

import os
import re

import pytest

from tests.probe.probing import run_probed

LINE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d{3} (INFO|WARNING|ERROR) probe\[\d+\] (.*)")


def logged(tmp_path, script, **variables):
    log = tmp_path / "stallwatch.log"
    done, _ = run_probed(tmp_path, script, STALLWATCH_LOG_FILE=str(log), **variables)
    assert (done.returncode, done.stderr) == (0, "")
    assert log.stat().st_mode & 0o777 == 0o600
    return done.stdout, log.read_text()


def test_the_hook_and_the_world_are_logged(tmp_path):
    pytest.importorskip("mpi4py")
    _, text = logged(tmp_path, "from mpi4py import MPI")
    messages = [LINE.fullmatch(line)[2] for line in text.splitlines()]
    assert "ran the hook for mpi4py.MPI" in messages
    assert "joined mpi4py as rank 0 of 1, generation 0" in messages


def test_a_swallowed_error_is_logged_with_its_frames_and_no_secret(tmp_path):
    script = """
        import os, stallwatch

        class Name:
            def __str__(self):
                raise ValueError(os.environ["API_TOKEN"] + " is\\nrefused")

        with stallwatch.phase(Name()):
            pass
        """
    _, text = logged(tmp_path, script, API_TOKEN="hunter2hunter2")
    assert r"switched off phases: the probe failed with ValueError: *** is\nrefused" in text
    assert re.search(r"train\.py', line 6, in __str__", text)
    assert "hunter2" not in text


def test_a_repeated_remark_is_logged_once(tmp_path):
    _, text = logged(tmp_path, "import stallwatch\nfor _ in range(9): stallwatch.step(samples=-1)")
    assert text.count("samples must be one number") == 1


def test_a_process_that_cannot_be_watched_says_why(tmp_path):
    _, text = logged(tmp_path, "", STALLWATCH_SHM_DIR=os.devnull)
    assert "not watched: NotADirectoryError" in text


def test_logging_keeps_no_descriptor_and_imports_nothing_of_the_jobs(tmp_path):
    script = "import os, sys; print(os.listdir('/proc/self/fd'), 'logging' in sys.modules)"
    bare, _ = run_probed(tmp_path, script, STALLWATCH_DISABLE="1")
    output, text = logged(tmp_path, script)
    assert "watched, with the record" in text
    assert output == bare.stdout


@pytest.mark.parametrize("name", ["missing/log", "pipe", "/dev/full"])
def test_a_log_that_cannot_be_written_does_no_harm(name, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    done, records = run_probed(tmp_path, "print('ran')", STALLWATCH_LOG_FILE=str(tmp_path / name))
    assert (done.stdout, done.stderr, len(records)) == ("ran\n", "", 1)
