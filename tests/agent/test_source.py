"""What the sidecar reads from a job's source."""

import os
import threading

import pytest

from stallwatch_agent.source import files
from stallwatch_agent.source.syntax import blocks_of, constructs, parse
from tests.support.tools import wait_for

LOOP = """\
if __name__ == '__main__':
    for batch in batches:
        if batch:
            first({})
        else:
            second()
        def inner():
            while third():
                pass
    last()
"""
AROUND = {
    4: [("for", 2), ("if", 3)],
    6: [("for", 2), ("else", 3)],
    8: [("for", 8)],
    10: [],
}


@pytest.mark.parametrize("argument", ["", 'f"{names["newer Python"]}"', "t'newer still'"])
@pytest.mark.parametrize("saved_as", ["\n", "\r\n"])
def test_loops_and_branches_around_a_line_are_found(argument, saved_as):
    source = LOOP.format(argument).replace("\n", saved_as).encode("utf-8-sig")
    blocks = blocks_of(parse(source))
    assert {line: constructs(blocks, line) for line in AROUND} == AROUND


@pytest.mark.parametrize("source", [b"\0\xff", b"def (", b"(" * 100_000, b"  a\n b\n"])
def test_what_is_no_python_has_no_loops(source):
    tree = parse(source)
    assert tree is None or not blocks_of(tree)


def test_only_a_regular_file_is_read(tmp_path):
    os.mkfifo(tmp_path / "train.py")
    assert files.SourceFiles().read(str(tmp_path / "train.py")) == b""


def test_a_file_system_that_hangs_is_asked_again_later(tmp_path, monkeypatch):
    (tmp_path / "real.py").write_text("for _ in ():\n    pass\n")
    (tmp_path / "train.py").symlink_to(tmp_path / "real.py")
    is_back, find = threading.Event(), files._as_seen_by
    monkeypatch.setattr(files, "_as_seen_by", lambda *given: is_back.wait() and find(*given))
    sources = files.SourceFiles()
    with pytest.raises(files.NotYet):
        sources.blocks(str(tmp_path / "train.py"))
    is_back.set()
    wait_for(lambda: all(read.done() for read in files._reading.values()), "the read")
    assert constructs(sources.blocks(str(tmp_path / "train.py")), 2) == [("for", 1)]
