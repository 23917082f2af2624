"""The variables without which NCCL cannot be watched. The job's own settings hold."""

from __future__ import annotations

import os
import zlib

from stallwatch import _node
from stallwatch._record import record
from stallwatch._types import Mapping

_RAS_PORT = 28028


def setting(environment: Mapping[str, str], name: str) -> str | None:
    """Look a variable up as NCCL does: in the environment, and then in its two files."""
    if name in environment:
        return environment[name]
    own = environment.get("NCCL_CONF_FILE") or f"{environment.get('HOME', '')}/.nccl.conf"
    for path in (own, "/etc/nccl.conf"):
        try:
            with open(path, "rb") as file:
                for line in file:
                    key, _, value = os.fsdecode(line.rstrip(b"\r\n")).partition("=")
                    if key == name:
                        return value
        except OSError:
            pass
    return None


def ras_address(environment: Mapping[str, str]) -> str:
    """Give a job a loopback address of its own: a port of its own could be one that it needs."""
    digest = zlib.crc32(os.fsencode(environment.get("STALLWATCH_JOB_ID", "")))
    own = f"127.{64 + digest % 128}.{digest >> 8 & 255}.{1 + (digest >> 16) % 254}:{_RAS_PORT}"
    return setting(environment, "NCCL_RAS_ADDR") or own


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Name its threads, since its proxy spins like one of the job's. Keep its RAS to this job."""
    wanted = {"NCCL_SET_THREAD_NAME": "1", "NCCL_RAS_ADDR": ras_address(environment)}
    return {name: text for name, text in wanted.items() if setting(environment, name) is None}


def prepare() -> None:
    if "ras_address" not in record.facts:
        environment = {**os.environ, "STALLWATCH_JOB_ID": _node.job_id()}
        os.environ.update(variables(environment))
        record.state(ras_address=ras_address(environment)[:256])


def record_completions() -> None:
    """Turn PyTorch's flight recorder on, as it is by default from torch 2.11."""
    if "TORCH_FR_BUFFER_SIZE" not in os.environ:
        os.environ.setdefault("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000")
