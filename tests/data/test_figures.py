"""The rank table and the summary, and records that make no sense."""

import random
import struct

import msgspec
import pytest

from stallwatch import _layout as layout
from stallwatch._record import Record
from stallwatch_agent.records.data import MeterTracker
from stallwatch_agent.records.reader import DamagedRecord, RecordReader
from stallwatch_agent.wire.data import Data
from stallwatch_cli.figures import rank_cells, summary
from stallwatch_server.document.model import Document, JobSummary


def document(size, odd_rank=2, steps=100, **odd):
    usual = {"host": "a", "pid": 1, "state": "exited", "steps": steps, "age_seconds": 100.0}
    usual |= {"waited_seconds": 40.0, "samples": 800, "input_seconds": 1.0}
    rows = [{"rank": rank, **usual, **(odd if rank == odd_rank else {})} for rank in range(size)]
    job = JobSummary(id="a", name="a", state="finished", world_size=size, watched=size, steps=steps)
    return Document(job=job, ranks=rows)


def test_the_summary_says_whom_the_ranks_waited_for():
    assert summary(document(4, waited_seconds=0.0, input_seconds=41.0)) == [
        "100 steps, 3,200 samples in 100 s",
        "waiting for other ranks took 40 s (40%) per rank, mostly for rank 2",
        "waiting for data took 41 s (41%) on rank 2",
    ]


def test_equal_waits_blame_nobody():
    assert summary(document(4, waited_seconds=36.0))[1:] == [
        "waiting for other ranks took 39 s (39%) per rank"
    ]


def test_a_job_without_steps_has_no_summary():
    assert summary(document(4, steps=0)) == []


def test_the_table_of_a_large_job_keeps_the_odd_rank():
    (heading, *rows), left_out = rank_cells(document(500, odd_rank=321, samples=1600))
    assert heading == ["rank", "host", "state", "steps", "samples", "input", "waited"]
    assert rows[-1][:5] == ["321", "a", "exited", "100", "1,600"]
    assert len(rows) + left_out == 500


@pytest.fixture
def record(tmp_path):
    record = Record()
    record.publish(str(tmp_path))
    record.allocate(512)
    site = {"folder": "/", "function": "", "frames": [["train.py", 1]], "depth": 1}
    record.define("site", 0, site)
    return record


def test_whatever_a_meter_holds_the_report_is_valid(record):
    for cell, source in (
        (layout.CELLS, "loader"),
        (layout.CELLS + 500, "step"),
        (2**60, "optimizer"),
    ):
        record.define("meter", cell, {"number": cell, "source": source, "site": 0})
    reader, chance = RecordReader(record.path), random.Random(0)
    watch = MeterTracker(reader)
    values = [0, 1, 1, 1, 1, 1, 2, 7, 7, 1e10, 1e10, 1e39, 0.5, 1e-300]
    for tick in range(600):
        odd = [float("nan"), -1] * (tick % 10 == 0)
        numbers = [chance.choice(values + odd) for _ in range(512)]
        record.write(layout.CELLS * layout.WORD, struct.pack("512d", *numbers))
        reader.refresh()
        watch.update(tick)
        assert msgspec.json.decode(msgspec.json.encode(watch.report()), type=Data)
    reader.close()


def test_a_malformed_meter_is_a_damaged_record(record):
    record.define("meter", layout.CELLS, {"number": "here"})
    reader = RecordReader(record.path)
    with pytest.raises(DamagedRecord, match="number"):
        reader.refresh()
    reader.close()
