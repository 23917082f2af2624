"""However a log was tagged, wrapped or saved, it reads like the clean one."""

import gzip
import html
import io
import json
import re
import textwrap
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch_agent.logs.blocks import BLOCK
from stallwatch_agent.logs.reader import read_log
from tests.logs.samples import NOISE, RANK_2_AT_FAULT, blamed, explained, verdict

BAR = "\r 40%|████      | 4/10 [00:02<00:03,  1.9it/s]"


def each_line(change):
    return lambda log: "".join(change(line) + "\n" for line in log.splitlines())


def in_pieces(line):
    """As MPICH prints two ranks' unbuffered writes."""
    half = len(line) // 2
    return f"[0] {line[:half]}[1] step 7\n[0] {line[half:]}[0] "


def hard_wrapped(width):
    return each_line(lambda s: "\n".join(s[i : i + width] for i in range(0, len(s), width)))


MESS = {
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: log.replace("\n", "\r"),
    "no final newline": str.rstrip,
    "bom": lambda log: log.encode("utf-8-sig"),
    "utf-16": lambda log: log.encode("utf-16"),
    "utf-16 without a mark": lambda log: log.encode("utf-16-be"),
    "bad bytes": lambda log: b"\xff\x00\xc3(\n" + log.encode() + b"\x80",
    "gzip": lambda log: gzip.compress(log.encode()),
    "joined gzips": lambda log: gzip.compress(NOISE.encode()) + gzip.compress(log.encode()),
    "cut gzip": lambda log: gzip.compress(log.encode())[:-8],
    "colour": each_line(
        lambda s: f"\x1b[33m{s.replace('ranks', 'ran' + chr(27) + '[1mks')}\x1b[0m"
    ),
    "progress bars": each_line(lambda s: f"{BAR}{BAR}\r{s}"),
    "glued to a progress bar": each_line(lambda s: BAR + s),
    "horovodrun": each_line(lambda s: f"Fri Mar  1 10:00:07 2024[0]<stderr>:{s}"),
    "open mpi": each_line(lambda s: f"[1,0]<stderr>:{s}\n[1,1]<stdout>:5: [batch]"),
    "mpich": each_line(in_pieces),
    "srun": each_line(lambda s: f" 0: {s}\n 1: [INFO] saving"),
    "kubectl": each_line(lambda s: f"[pod/worker-0/main] 2024-03-01T10:00:07.123Z {s}"),
    "word wrap": each_line(lambda s: textwrap.fill(s, 50, break_on_hyphens=False)),
    "terminal wrap": hard_wrapped(80),
    "quoted": each_line(lambda s: f"> {s}"),
    "wrapped, then quoted": lambda log: each_line(lambda s: f"> > {s}")(hard_wrapped(72)(log)),
    "wrapped with an indent": each_line(lambda s: textwrap.fill(s, 60, subsequent_indent="    ")),
    "fenced": lambda log: f"It hangs:\n```{log.rstrip()}```\nAny idea?\n",
    "inline code": each_line(lambda s: f"`{s}`\n"),
    "markdown escapes": lambda log: re.sub(r"[][_<>*#]", r"\\\g<0>", log),
    "html": lambda log: html.escape(each_line(lambda s: f"[1,0]<stderr>:{s}")(log), quote=False),
    "colour without escapes": each_line(lambda s: f"^[[1;31m{s}[0m"),
    "json records": each_line(lambda s: json.dumps({"log": s + "\n", "stream": "stderr"})),
    "one json string": lambda log: json.dumps({"output": log}),
    "ray": each_line(lambda s: f"\x1b[36m(Worker pid=71, ip=10.0.0.2)\x1b[0m {s}"),
    "pdsh": each_line(lambda s: f"10.0.0.2: {s}"),
    "tee": each_line(lambda s: f"[default0]:{s}"),
    "steps that look like tags": lambda log: "[100] loss 0.5\n[200] loss 0.4\n" + log,
    "amid training output": lambda log: NOISE * 2000 + log + NOISE * 2000,
    "after an endless line": lambda log: "x" * (5 * BLOCK) + "\n" + log,
}


@pytest.mark.parametrize("mess", MESS)
@pytest.mark.parametrize("name", RANK_2_AT_FAULT)
def test_mess_does_not_change_the_verdict(name, mess):
    log = RANK_2_AT_FAULT[name]
    messy, clean = verdict(MESS[mess](log)), verdict(log)
    assert (messy.kind, messy.ranks, messy.waiting) == (clean.kind, (2,), clean.waiting)


@pytest.mark.parametrize("name", RANK_2_AT_FAULT)
def test_a_wrap_at_any_column(name):
    log = RANK_2_AT_FAULT[name]
    clean = blamed(log)
    assert [w for w in range(40, 133) if blamed(hard_wrapped(w)(log)) != clean] == []


@pytest.mark.parametrize("name", RANK_2_AT_FAULT)
def test_a_message_across_two_blocks(name):
    log = RANK_2_AT_FAULT[name]
    for cut in range(1, len(log), 97):
        padding = ("." * 1023 + "\n") * (3 * BLOCK // 1024)
        assert verdict(padding[cut:] + log).evidence == verdict(log).evidence


def test_line_numbers_count_what_was_skipped():
    assert explained(NOISE * 5000 + RANK_2_AT_FAULT["stalled ranks"]).history[0].line == 5002


@pytest.mark.parametrize(
    "unit", [NOISE, "x", "Missing ranks:\n2: [" + "name, " * 20000], ids=["lines", "line", "entry"]
)
def test_memory_does_not_grow_with_the_log(unit):
    def peak(size):
        stream = io.BytesIO(unit.encode() * (size // len(unit)))
        tracemalloc.start()
        read_log(stream)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4 << 20) < peak(1 << 20) + (1 << 18)


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.lists(st.sampled_from("".join(RANK_2_AT_FAULT.values()).splitlines(keepends=True))))
def test_lines_in_any_order_never_prove_anything_or_blame_a_waiting_rank(lines):
    explanation = explained("".join(lines))
    for moment in explanation.history:
        assert moment.finding.certainty == "likely"
        assert set(moment.finding.ranks) <= set(range(explanation.world_size))
        assert set(moment.finding.ranks).isdisjoint(moment.finding.waiting)
