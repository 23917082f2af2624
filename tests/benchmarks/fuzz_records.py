"""Fuzzes the way from a record to a diagnosis. Target: no exception but ``DamagedRecord``.

Each input overwrites bytes of the record of a real rank. Takes libFuzzer's options.
"""

import os
import struct
import sys
import tempfile
from pathlib import Path

import atheris
import msgspec

with atheris.instrument_imports(include=["stallwatch_agent", "stallwatch_server.diagnosis"]):
    from stallwatch_agent.records.reader import DamagedRecord, RecordReader
    from stallwatch_agent.sidecar.handles import Handle
    from stallwatch_agent.sidecar.rank_report import report_on
    from stallwatch_agent.sidecar.watched import Watched
    from stallwatch_agent.wire.report import VERSION, JobInfo, Report
    from stallwatch_server.diagnosis.kinds import kinds
    from stallwatch_server.diagnosis.model import Options
    from stallwatch_server.jobs.state import JobState
    from tests.support.diagnosing import diagnose

    kinds()  # Imports the rules.

from tests.frameworks.probed import ProbedJob
from tests.support.jobs import launcher
from tests.support.tools import ROOT


def real_record(folder):
    """Of a rank that waits in the demo's deadlock."""
    command = [*launcher("mpi4py", 3).command, ROOT / "server/stallwatch_cli/demo_job.py"]
    with ProbedJob(folder, [(command, {})]) as job:
        job.until(lambda: any(seen.op == "Barrier" for seen in job.waits(2)), "the hang")
        return Path(job.record(0).path).read_bytes()


def diagnosis_of(path):
    watched = Watched(RecordReader(str(path)), Handle(os.getpid()), 0.0)
    try:
        state = JobState("job", JobInfo(name="job"))
        for number in (1, 2):
            watched.update(100.0 * number)
            ledger = msgspec.Raw(msgspec.json.encode(watched.ledger()))
            ranks = (report_on(watched, 100.0 * number, 0, None),)
            node = {"node": "n", "host": "h", "sidecar": 1, "number": number, "job": state.info}
            report = Report(version=VERSION, ranks=ranks, ledgers=(ledger,), **node)
            # The server must take whatever the sidecar makes of a record.
            state.apply(msgspec.json.decode(msgspec.json.encode(report), type=Report), 0.0)
        return diagnose(state.views()[0], 0.0, Options())
    except DamagedRecord:
        return None
    finally:
        watched.record.close()
        watched.handle.close()


def main():
    folder = Path(tempfile.mkdtemp(prefix="stallwatch-fuzz-"))
    original, path = real_record(folder), folder / "fuzzed"
    path.write_bytes(original)
    used = [at for at in range(0, len(original), 8) if any(original[at : at + 8])]
    places = sorted({at + offset for at in used for offset in range(-16, 24) if at + offset >= 0})
    descriptor = os.open(path, os.O_RDWR)

    def check(data):
        edits = [
            (places[place % len(places)], bytes([value]))
            for place, value in struct.iter_unpack("<HB", data[: len(data) // 3 * 3])
        ]
        for at, value in edits:
            os.pwrite(descriptor, value, at)
        diagnosis_of(path)
        for at, _ in edits:
            os.pwrite(descriptor, original[at : at + 1], at)

    defaults = ["-max_total_time=60", "-seed=1", "-max_len=24", f"-artifact_prefix={folder}-"]
    atheris.Setup([sys.argv[0], *defaults, *sys.argv[1:]], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
