"""A program does the same watched as bare, whatever it does to its process."""

import re
import shutil
import sys
from pathlib import Path

import pytest

from tests.probe.probing import PACKAGE, facts, run_probed

RANDOM_PROGRAM = (Path(__file__).parent / "jobs/random_program.py").read_text()


def outcome(folder, seed, **variables):
    (folder / "out").mkdir()
    path = f"{PACKAGE / '_boot'}:{PACKAGE.parent}"
    arguments = [str(seed), "0"]
    done, records = run_probed(
        folder, RANDOM_PROGRAM, arguments=arguments, PYTHONPATH=path, **variables
    )
    files = {file.name: file.read_text() for file in (folder / "out").iterdir()}
    shutil.rmtree(folder / "out")
    stderr = done.stderr
    if sys.version_info < (3, 11):  # There a wrapper cannot take itself out of a traceback.
        stderr = re.sub(f'  File "{re.escape(str(PACKAGE))}.*\n.*\n', "", stderr)
    return (done.returncode, done.stdout, stderr, files), records


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_does_the_same(seed, tmp_path):
    bare, _ = outcome(tmp_path, seed, STALLWATCH_DISABLE="1")
    watched, records = outcome(tmp_path, seed)
    assert watched == bare
    assert records
    assert not any('"off"' in facts(record) for record in records)


def test_a_forked_child_keeps_the_descriptors_that_its_parent_reused(tmp_path):
    done, _ = run_probed(
        tmp_path,
        """
        import os
        os.closerange(3, 256)
        log, checkpoint = open("log", "wb", 0), open("checkpoint", "wb", 0)
        if not os.fork():
            other = open("other", "wb", 0)
            checkpoint.write(b"weights")
            other.write(b"other")
            os._exit(0)
        os.wait()
        """,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert (tmp_path / "checkpoint").read_bytes() == b"weights"


def test_a_rank_reads_no_source_and_no_other_threads_stack(tmp_path):
    """Either would show as an audit event."""
    done, (record,) = run_probed(
        tmp_path,
        """
        import _thread, functools, sys, threading, stallwatch
        from mpi4py import MPI
        import stallwatch._data.tracking, stallwatch._data.steps

        events = set()
        sys.addaudithook(lambda event, _: events.add(event))
        for batch in stallwatch.track([1, 2]):
            MPI.COMM_WORLD.Barrier()
        thread = threading.Thread(target=MPI.COMM_WORLD.Barrier)  # It has no line of the user's.
        thread.start()
        thread.join()
        print(*events)
        """,
    )
    events = set(done.stdout.split())
    assert "sys._getframe" in events, done.stderr
    assert not events & {"open", "compile", "sys._current_frames"}
    assert '"off"' not in facts(record)


def test_a_job_that_recovers_from_its_recursion_limit_is_not_harmed(tmp_path):
    done, _ = run_probed(
        tmp_path,
        """
        import stallwatch
        stallwatch.step()

        def descend():
            stallwatch.step()
            descend()

        try:
            descend()
        except RecursionError:
            print("caught")
        """,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "caught\n", "")
