"""The probe on its own. These tests use the standard library alone, and also run on Python 3.8."""

import os
import pkgutil
import subprocess
import sys

import pytest

import stallwatch
from stallwatch import _groups, _layout
from tests.probe.probing import PACKAGE, facts, run_probed, word


def test_every_module_imports_with_the_standard_library_alone():
    names = [m.name for m in pkgutil.walk_packages([str(PACKAGE)], "stallwatch.")]
    assert len(names) > 20
    script = f"import sys; sys.path.append({str(PACKAGE.parent)!r}); import {', '.join(names)}"
    subprocess.run([sys.executable, "-I", "-S", "-c", script], check=True)


def test_the_three_calls_are_harmless_where_nothing_watches():
    batches = [1, 2]
    with stallwatch.phase("checkpoint"):
        stallwatch.step(samples=3, tokens=4)
    assert stallwatch.track(batches) is batches
    assert stallwatch.__all__ == ["phase", "step", "track"]


def test_steps_and_the_phase_reach_the_record(tmp_path):
    done, (record,) = run_probed(
        tmp_path,
        """
        import os, stallwatch
        for batch in stallwatch.track([[1, 2], [3, 4], [5]]):
            stallwatch.step(samples=len(batch))
        with stallwatch.phase("checkpoint"):
            os._exit(0)
        """,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert word(record, _layout.EXPLICIT_STEPS) == 3
    assert record.read_bytes()[_layout.PHASE * _layout.WORD :].startswith(b"checkpoint")
    assert (record.stat().st_mode & 0o777, record.parent.stat().st_mode & 0o777) == (0o600, 0o700)


def test_a_forked_child_does_not_write_to_its_parents_record(tmp_path):
    _, (record,) = run_probed(
        tmp_path,
        """
        import os, stallwatch
        stallwatch.step()
        if not os.fork():
            stallwatch.step()
            raise KeyError("child")
        os.wait()
        """,
    )
    assert word(record, _layout.EXPLICIT_STEPS) == 1
    assert "KeyError" not in facts(record)


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("import json", '"asked_status":0'),
        ("import json, sys\nsys.exit(7)", '"asked_status":7'),
        ("import json, sys\ntry: sys.exit(7)\nexcept SystemExit: pass", '"asked_status":0'),
        ("import json\n{}['key']", '"type":"KeyError","message":"\'key\'","where":"train.py:2"'),
    ],
)
def test_the_end_of_the_script_is_recorded(script, expected, tmp_path):
    _, (record,) = run_probed(tmp_path, script)
    assert expected in facts(record)


@pytest.mark.parametrize("imports", ["atexit, os", "atexit, os, threading"])
def test_the_script_has_ended_before_its_exit_handlers_run(imports, tmp_path):
    _, (record,) = run_probed(tmp_path, f"import {imports}\natexit.register(os._exit, 0)")
    assert '"stage":"script_ended"' in facts(record)


def test_the_start_imports_no_slow_module(tmp_path):
    script = "import sys; print(*sys.modules)"
    plain, _ = run_probed(tmp_path, script, STALLWATCH_DISABLE="1")
    probed, _ = run_probed(tmp_path, script)
    added = set(probed.stdout.split()).difference(plain.stdout.split())
    assert "stallwatch._record" in added
    assert not added & {"threading", "functools", "importlib", "json", "re", "typing"}


@pytest.mark.parametrize(
    "variables", [{"STALLWATCH_DISABLE": "1"}, {"STALLWATCH_SHM_DIR": os.devnull}]
)
def test_without_a_record_the_script_runs_as_ever(variables, tmp_path):
    done, records = run_probed(tmp_path, "print('ran')", **variables)
    assert (done.stdout, done.stderr, records) == ("ran\n", "", [])


def test_a_fault_in_a_hook_is_reported_and_the_import_succeeds(tmp_path):
    (tmp_path / "mpi4py").mkdir()
    (tmp_path / "mpi4py/__init__.py").touch()
    (tmp_path / "mpi4py/MPI.py").write_text("ANSWER = 42\n")
    done, (record,) = run_probed(tmp_path, "from mpi4py import MPI; print(MPI.ANSWER)")
    assert (done.stdout, done.stderr) == ("42\n", "")
    assert "mpi4py: the probe failed with AttributeError" in facts(record)


@pytest.mark.parametrize("ranks", [[0], [0, 1, 2], [1, 3, 5, 6], [9, 4, 0, 7, 8]])
def test_runs_give_back_their_ranks(ranks):
    assert [rank for run in _groups.as_runs(ranks) for rank in range(*run)] == sorted(ranks)
