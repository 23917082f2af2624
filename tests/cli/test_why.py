"""What ``why`` and ``status`` make of a document, and where a notice begins."""

import subprocess
import sys
from datetime import UTC, datetime

import pytest

from stallwatch_cli.render import render_document
from stallwatch_server.document.model import Document
from stallwatch_server.incidents.stacks import merge_stacks
from tests.diagnosis.test_absence import job_of, rank, thread
from tests.support.server import command

NOW = datetime(2026, 1, 1, tzinfo=UTC)
LONG = "/home/someone/projects/a-long-name/train.py"


def incident(kind="collective_mismatch", severity="page", resolution=None):
    return {
        "id": kind,
        "kind": kind,
        "severity": severity,
        "certainty": "likely",
        "ranks": [1],
        "hosts": [],
        "waiting": [0],
        "summary": f"At {LONG}:7.",
        "advice": "mend it.",
        "evidence": [{"ranks": [1], "what": "waits", "where": f"{LONG}:7"}],
        "opened_at": NOW,
        "resolution": resolution,
        "resolved_at": resolution and NOW,
    }


def document(state, *incidents, **parts):
    job = {"id": "train", "name": "train", "state": state, "world_size": 2, "watched": 2}
    return Document(job={**job, "steps": 9}, incidents=incidents, **parts)


def why(*arguments, **parts):
    return render_document(document(*arguments, **parts), color=False)


@pytest.mark.parametrize(("state", "end"), [("running", "recovered"), ("finished", "ended")])
def test_a_healthy_run_reads_as_healthy(state, end):
    text = why(state, incident("slow_phase", "notice", end))
    assert text.splitlines()[0].endswith(": healthy")
    assert "Fix:" not in text
    assert "slow_phase" in text.partition("Earlier")[2]


def test_a_job_that_ended_with_a_finding_is_not_called_healthy():
    text = why("finished", incident("straggler", "notice", "ended"))
    assert "healthy" not in text
    assert "Fix: mend it." in text


def test_status_gives_the_cause_of_a_stall_that_was_cancelled(tmp_path):
    folder = tmp_path / "state/stallwatch/jobs"
    folder.mkdir(parents=True)
    saved = document("failed", incident(resolution="cancelled"))
    (folder / "train.json").write_bytes(saved.encoded())
    assert "mismatched collectives, rank 1 (then cancelled)" in command(tmp_path, "status").stdout


def test_the_parted_histories_are_shown_and_a_long_path_only_once():
    both, saving = {"what": "all_reduce", "where": f"{LONG}:5"}, {"what": "barrier", "where": "a:7"}
    lanes = [
        {"ranks": [1], "operations": [both, saving]},
        {"ranks": [0], "operations": [both, None]},
    ]
    history = {"group": "world", "size": 2, "pairing": "order", "numbers": [8, 9], "parts_at": 1}
    text = why("stalled", incident(), histories=[{**history, "lanes": lanes}])
    assert [" ".join(line.split()) for line in text.split("\n\n")[-1].splitlines()] == [
        "Last collectives of world (2 ranks):",
        "#8 ranks 0-1 all_reduce train.py:5",
        "they part here:",
        "#9 rank 1 barrier a:7",
        "rank 0 not submitted",
    ]
    assert text.count(LONG) == 1


def test_the_suspects_stack_leads_with_its_library_frames_and_bystanders_are_folded():
    reducing = "torch/distributed/distributed_c10d.py all_reduce"
    logger = thread("sleep", "my.py log", main=False, name="logger")
    saver = thread("lock", reducing, "saving.py save", main=False, name="saver")
    stuck = thread("socket", "ssl.py read", "lib.py wrapper", "lib.py upload", "my.py train")
    held_up = rank(thread("lock", reducing, "my.py step"), logger, saver)
    job = job_of(held_up, rank(stuck, number=1), rank(stuck, number=2))
    text = why("stalled", incident(), stacks=merge_stacks(job, suspects=[1, 2]))
    assert [" ".join(line.split()) for line in text.split("\n\n")[-1].splitlines()[1:]] == [
        "ranks 1-2, main thread: waits on a socket",
        *("read ssl.py:1", "upload lib.py:1", "> train my.py:1"),
        "rank 0, main thread: waits in a collective",
        *("all_reduce torch/distributed/distributed_c10d.py:1", "> step my.py:1"),
        'rank 0, thread "saver": waits in a collective',
        *("all_reduce torch/distributed/distributed_c10d.py:1", "save saving.py:1"),
        'Idle bystanders: thread "logger" (rank 0)',
    ]


@pytest.mark.parametrize("into", ["file", "pipe"])
def test_a_notice_is_never_glued_to_a_progress_bar(into, tmp_path):
    script = "import os; from stallwatch_cli import messages as m; m.share_output(); "
    script += r"os.write(2, b'\r 40%|## |'); m.say('stallwatch: news', is_notice=True)"
    with open(tmp_path / "log", "wb") as log:
        stderr = log if into == "file" else subprocess.PIPE
        piped = subprocess.run([sys.executable, "-c", script], stderr=stderr, check=True).stderr
    assert (piped or (tmp_path / "log").read_bytes()) == b"\r 40%|## |\nstallwatch: news\n"
