"""Builds NCCL's plugin with the package. Without a C compiler the package is built without it."""

import os
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_FOLDER = Path("agent/stallwatch_agent/nccl")
_LIBRARY = "libstallwatch-nccl.so"
# NCCL unloads the plugin with its last communicator, and the record must outlive that.
_FLAGS = ("-std=gnu11", "-O2", "-shared", "-fPIC", "-Wl,-z,nodelete")


class BuildPlugin(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        folder = self.root / _FOLDER
        # A running job may have the old one mapped, so that file is not written to.
        (folder / _LIBRARY).unlink(missing_ok=True)
        compiler = shlex.split(os.environ.get("CC") or "cc")
        try:
            subprocess.run([*compiler, *_FLAGS, "plugin.c", "-o", _LIBRARY], cwd=folder, check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"stallwatch is built without its NCCL plugin: {error}")
            return
        build_data["artifacts"].append(f"/{_FOLDER / _LIBRARY}")
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{sysconfig.get_platform().replace('-', '_')}"
