"""What the probe and the sidecar make of a loop's own code."""

import textwrap

import pytest

from stallwatch_agent.records.meters import Meter
from stallwatch_agent.records.reader import RecordReader
from tests.probe.probing import run_probed

PRELUDE = """
import argparse, itertools, os, sys, threading, types
from itertools import islice as first
import stallwatch
from stallwatch import track

args = argparse.Namespace(limit=None, steps=1000, joins=False, really_joins=True)
LIMIT = 0
data = [1, 2, 3]
MODE = "all"
"""
HOROVOD = """
sys.modules["horovod"] = sys.modules["horovod.torch"] = types.ModuleType("horovod")
sys.modules["horovod"].torch = types.SimpleNamespace(join=int)
import horovod.torch as ring
"""

CASES = {
    "plain for": [
        "for b in track(data): pass",
        "for i, b in enumerate(track(data)):\n  if i % 10 == 0: print()",
        "for i, b in enumerate(\n  track(data)\n):\n  pass",
        "for b in track(data):\n  for x in data:\n    break",
        "for b in track(data):\n  def inner(): return 1",
        "for b in track(data):\n  if b < 0: raise ValueError",
        "for b in track(data):\n  if args.limit and b > args.limit: break",
        "for b in track(data):\n  if args.limit is not None and b > args.limit: break",
        "for b in track(data):\n  if MODE in ('some', '') or not MODE: break",
        "for b in track(data):\n  if LIMIT > 0 and b > LIMIT: break",
        "def epoch():\n  for b in track(data): pass\n  return 1\nepoch()",
        "for b in track(list(zip(data, data))): pass",
        "for b in track(data): pass\nos.path.join('a'); ''.join([])",
        HOROVOD + "for b in track(data): pass\nif args.joins: ring.join()",
    ],
    "capped for": [
        "for b in track(data):\n  if b > args.steps: break",
        "for b in track(data):\n  if b > 5: continue",
        "for b in track(data):\n  if MODE == 'all' and b > 5: break",
        "for b in track(data):\n  if 'l' in MODE and b > 5: break",
        "done = False\nfor b in track(data):\n  if done: break\n  done = True",
        "for b in track(data):\n  if args.limit: break\n  args.limit = 1",
        "for b in itertools.islice(track(data), 2): pass",
        "for b in first(track(data), 2): pass",
        "for i, b in zip(range(2), track(data)): pass",
        "for i, b in enumerate(first(track(data), 2)): pass",
        "for i, b in enumerate(track(data)):\n  if i < 2: pass",
        "for e in range(1):\n  for b in track(data):\n    if b > 5: break",
    ],
    "open for": [
        "def train():\n  for b in track(data):\n    if b > 5: return\ntrain()",
        "def epoch():\n  for b in track(data):\n    if b > 5: break\nepoch()",
        "for b in track(data):\n  if b > 5: sys.exit()",
        "for e in range(1):\n  for b in track(data):\n    if b > 5: break\n  if b > 5: break",
        "for b in track(data): pass\nwhile not data: pass",
        "def pad(n):\n  for _ in range(n): pass\nfor b in track(data): pass\npad(0)",
    ],
    "open next": ["next(iter(track(data)))", "batches = first(track(data), 2)\nnext(batches)"],
    "open other": [
        "def ahead():\n  for b in track(data): yield b\nlist(ahead())",
        "def read():\n  for b in track(data): pass\nt = threading.Thread(target=read)\n"
        "t.start(); t.join()",
        "import statistics\nfor x in [statistics.mean(track(data))]: pass",
    ],
    "joins for": [
        HOROVOD + "for b in track(data): pass\nring.join()",
        HOROVOD + "for b in track(data): pass\nif args.really_joins: ring.join()",
        HOROVOD + "def end(): ring.join()\ndef epoch():\n  for b in track(data): pass\nepoch()",
        HOROVOD + "import ending\nfor b in track(data): pass",
    ],
}


@pytest.mark.parametrize(
    ("expected", "code"), [(expected, code) for expected in CASES for code in CASES[expected]]
)
def test_loop(expected, code, tmp_path):
    (tmp_path / "ending.py").write_text("def end(hvd):\n  hvd.join()\n")
    done, (path,) = run_probed(tmp_path, PRELUDE + textwrap.dedent(code))
    assert done.stderr == ""
    reader = RecordReader(str(path))
    reader.refresh()
    (entry,) = reader.meters.values()
    assert Meter(reader, entry).loop() == tuple(expected.split())
    reader.close()
