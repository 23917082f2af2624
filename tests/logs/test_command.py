import bz2
import gzip
import json
import lzma
import os
import pickle
import subprocess

import pytest

from stallwatch_server.document.model import read_document
from tests.logs.samples import NOISE, RANK_2_AT_FAULT, warning
from tests.logs.test_dumps import STEPS, call, dump
from tests.support.tools import STALLWATCH, program

LOG = RANK_2_AT_FAULT["missing ranks"].encode()


def explain(*arguments, stdin=b""):
    done = subprocess.run([STALLWATCH, "explain", *arguments], input=stdin, capture_output=True)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def test_the_verdict_comes_first_and_the_document_is_saved(tmp_path):
    (tmp_path / "job.out").write_bytes(LOG)
    status, out, _ = explain(tmp_path / "job.out", "--save", tmp_path / "job.json")
    assert status == 0
    assert out.startswith("stallwatch: job.out is stalled: uneven batch counts (likely")
    assert "Over time:" in out
    assert "This log cannot tell:" in out
    assert read_document(tmp_path / "job.json").incidents[0].ranks == [2]


def test_json_from_gzip_on_stdin():
    document = json.loads(explain("--json", "--world-size", "6", stdin=gzip.compress(LOG))[1])
    assert (document["job"]["world_size"], document["job"]["watched"]) == (6, 0)
    assert [moment["line"] for moment in document["history"]] == [2, 7]
    assert document["incidents"][0]["certainty"] == "likely"


def test_the_command_suggested_for_a_packed_log_can_be_pasted(tmp_path):
    packed = tmp_path / "job's log; 2.xz"
    packed.write_bytes(lzma.compress(LOG))
    suggestion = explain(packed)[2].partition("Try: ")[2]
    path = {"PATH": f"{os.path.dirname(STALLWATCH)}:{os.path.dirname(program('xzcat'))}"}
    pasted = subprocess.run(suggestion, shell=True, env=path, capture_output=True, text=True)
    assert "uneven batch counts" in pasted.stdout


def test_a_log_with_no_warning():
    assert "no Horovod stall warning" in explain("-", stdin=NOISE.encode())[1]
    assert json.loads(explain("--json", stdin=NOISE.encode())[1])["incidents"] == []


def test_a_tensor_name_cannot_steer_the_terminal():
    out = explain(stdin=warning({1: "a\x1bcb\x07"}).encode())[1]
    assert r"a\x1bcb\x07" in out


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        ([], b"", "stdin is empty"),
        (["absent.log"], b"", "cannot read absent.log: No such file"),
        (["."], b"", "Is a directory"),
        ([], lzma.compress(LOG), "xzcat"),
        ([], bz2.compress(LOG), "bzcat"),
        ([], bz2.compress(LOG, compresslevel=1), "bzcat"),
        (["--world-size", "2"], LOG, "at least 4 ranks"),
    ],
    ids=["empty", "absent", "folder", "xz", "bzip2", "bzip2 -1", "too few ranks"],
)
def test_mistakes_get_one_clear_line(arguments, stdin, message):
    status, _, error = explain(*arguments, stdin=stdin)
    assert status == 2
    assert message in error
    assert error.count("\n") == 1


def test_save_never_overwrites_the_log(tmp_path):
    log = tmp_path / "job.out"
    log.write_bytes(LOG)
    assert explain(log, "--save", log)[0] == 2
    assert log.read_bytes() == LOG


def test_a_folder_of_dumps(tmp_path):
    for rank, last in enumerate([call(20), call(40, "barrier"), call(20)]):
        (tmp_path / f"rank_{rank}").write_bytes(pickle.dumps(dump([*STEPS, last])))
    status, out, _ = explain(tmp_path)
    assert status == 0
    assert "rank 1 submitted barrier at /me/train.py:40" in out
    assert "Name the folder" in explain(tmp_path / "rank_0")[2]
    assert "would overwrite" in explain(tmp_path, "--save", tmp_path / "rank_0")[2]
