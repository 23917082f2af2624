"""A node's sources of evidence, each added as one file."""

import sys

import pytest

from stallwatch_agent.process import procfs
from stallwatch_agent.sidecar import sources
from stallwatch_agent.wire.evidence import Reading
from tests.support.tools import wait_for

HEAD = """
import threading
from stallwatch_agent.sidecar.sources import SourceOff
from stallwatch_agent.wire.evidence import Reading, SourceEvidence
released = threading.Event()
def observe(ranks):
"""
BODIES = {
    "good": "return SourceEvidence(readings=[Reading('celsius', 71.5, of='gpu0')])",
    "absent": "raise SourceOff('no such device')",
    "broken": "return 1 / 0",
    "unfit": "return SourceEvidence(readings=[Reading('celsius', float('nan'))])",
    "stuck": "released.wait(); return SourceEvidence(readings=[])",
}


def test_each_source_answers_or_says_why_not(tmp_path, monkeypatch):
    for name, body in BODIES.items():
        (tmp_path / f"{name}.py").write_text(f"{HEAD}    {body}\n")
    monkeypatch.setattr(sources, "__path__", [str(tmp_path)])
    monkeypatch.setattr(sources, "_DEADLINE_S", 0.5)
    node = sources.Sources()

    def answers():
        return {
            name: each.unseen or each.readings for name, each in node.gather(list, True).items()
        }

    expected = {
        "good": (Reading("celsius", 71.5, "gpu0"),),
        "absent": "it is off: no such device",
        "broken": "it failed with ZeroDivisionError",
        "unfit": "it failed with ValidationError",
        "stuck": "it has not answered within 0.5 s",
    }
    wait_for(lambda: answers() == expected, lambda: str(answers()))
    sys.modules[f"{sources.__name__}.stuck"].released.set()
    wait_for(lambda: answers()["stuck"] == (), "the late answer")


def test_pressure(monkeypatch):
    from stallwatch_agent.sidecar.sources import pressure

    text = "some avg10=90.00 avg60=1.00 avg300=0.00 total=9\nfull avg10={} avg60=0.50 total=4\n"
    files = {
        "/proc/pressure/memory": text.format("41.25"),
        "/proc/pressure/io": text.format("0.00"),
    }
    monkeypatch.setattr(procfs, "read", lambda path: files.get(path, ""))
    assert pressure.observe([]).readings == (Reading("memory", 0.4125), Reading("io", 0.0))
    files.clear()
    with pytest.raises(sources.SourceOff, match="psi=1"):
        pressure.observe([])
