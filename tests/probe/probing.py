"""Runs a script under the probe alone. It uses the standard library only, as Python 3.8 must."""

import struct
import subprocess
import sys
import textwrap
from pathlib import Path

import stallwatch
from stallwatch import _layout

PACKAGE = Path(stallwatch.__file__).parent


def run_probed(tmp_path, script, python=sys.executable, arguments=(), **variables):
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    environment = {
        "PYTHONPATH": str(PACKAGE / "_boot"),
        "STALLWATCH_JOB_ID": "job",
        "STALLWATCH_SHM_DIR": str(tmp_path),
        **variables,
    }
    command = [python, "train.py", *arguments]
    done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    return done, sorted(tmp_path.glob(f"*/*{_layout.RECORD_SUFFIX}"))


def word(record, index):
    return struct.unpack_from("q", record.read_bytes(), index * _layout.WORD)[0]


def facts(record):
    start = _layout.FACTS * _layout.WORD
    return record.read_bytes()[start : start + word(record, _layout.FACTS_LENGTH)].decode()
