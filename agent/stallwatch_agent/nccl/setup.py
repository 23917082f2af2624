"""Decides whether NCCL is given the plugin, and never in place of another."""

import os
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from stallwatch import _nccl

PLUGIN = Path(__file__).with_name("libstallwatch-nccl.so")
NOT_BUILT = "it was not built, since no C compiler worked when stallwatch was installed"

_VARIABLE = "NCCL_PROFILER_PLUGIN"


def _library_folders(environment: Mapping[str, str]) -> list[Path]:
    folders = environment.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    with suppress(OSError, subprocess.SubprocessError):
        cached = subprocess.run(["/sbin/ldconfig", "-p"], capture_output=True, timeout=10).stdout
        paths = (line.rpartition(" => ")[2] for line in os.fsdecode(cached).splitlines())
        folders += map(os.path.dirname, paths)
    return [Path(folder) for folder in dict.fromkeys(folders) if folder]


def other_plugin(environment: Mapping[str, str]) -> str | None:
    """Name the profiler that NCCL would load, which may be part of its network plugin."""
    if named := _nccl.setting(environment, _VARIABLE):
        return None if Path(named).name == PLUGIN.name else named
    net = _nccl.setting(environment, "NCCL_NET_PLUGIN") or "libnccl-net.so"
    net_names = [name for each in net.split(",") for name in (each, f"libnccl-net-{each}.so")]
    for folder in _library_folders(environment):
        with suppress(OSError):
            if (usual := folder / "libnccl-profiler.so").is_file():
                return str(usual)
        for path in map(folder.joinpath, net_names):
            with suppress(OSError):
                if path.is_file() and b"ncclProfiler_v" in path.read_bytes():
                    return str(path)
    return None


def why_not(environment: Mapping[str, str]) -> str | None:
    if not PLUGIN.is_file():
        return NOT_BUILT
    other = other_plugin(environment)
    return other and f"NCCL already has the profiler plugin {other}, and takes only one"


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return what a job needs for the plugin, whatever its language."""
    return {**_nccl.variables(environment), _VARIABLE: str(PLUGIN)}
