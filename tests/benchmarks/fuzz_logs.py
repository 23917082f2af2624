"""Fuzzes the log readers and their diagnosis. Target: no exception, and nothing proven.

Takes libFuzzer's options, such as ``-max_total_time=600``. A failing input is saved in the
system's temporary folder.
"""

import gzip
import io
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["stallwatch_agent", "stallwatch_server"]):
    from stallwatch_agent.logs.blocks import PackedError
    from stallwatch_agent.logs.reader import read_log
    from stallwatch_server.diagnosis.facts.logged import least_world_size
    from stallwatch_server.diagnosis.logs import explain_log

from tests.logs.samples import RANK_2_AT_FAULT


def check(data):
    try:
        report = read_log(io.BytesIO(data))
    except PackedError:
        return
    for world_size in (None, least_world_size(report) + 1):
        explanation = explain_log(report, world_size)
        for moment in explanation.history:
            finding = moment.finding
            assert finding.certainty == "likely"
            assert all(rank < explanation.world_size for rank in finding.ranks)
            assert set(finding.ranks).isdisjoint(finding.waiting)


def main():
    corpus = Path(tempfile.mkdtemp(prefix="stallwatch-fuzz-"))
    for name, log in RANK_2_AT_FAULT.items():
        (corpus / name).write_text(log)
        (corpus / f"{name}.gz").write_bytes(gzip.compress(log.encode()))
        (corpus / f"{name}.tagged").write_text("[0] " + log.replace("\n", "\n[0] "))
    defaults = ["-max_total_time=60", "-seed=1", "-timeout=20", f"-artifact_prefix={corpus}-"]
    atheris.Setup([sys.argv[0], *defaults, *sys.argv[1:], str(corpus)], check)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
