"""Builds the simulated device for a Python's own torch, once."""

import fcntl
import functools
import hashlib
import json
import subprocess

from tests.support.tools import ROOT, TOOLS, program

SOURCE = ROOT / "tests/scenarios/library/site-packages/simulated_gpu"
_SHARED = ROOT / "tests/hardware/stand_ins/nccl_host.h"
_VERSIONS = "import sys, importlib.metadata as m; print(sys.version, m.version('torch'))"
_FLAGS = """
import json, sysconfig, torch
home = torch.__path__[0]
names = ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
pybind = {name: getattr(torch._C, f"_PYBIND11_{name}", None) for name in names}
print(json.dumps([
    f"-isystem{home}/include", f"-isystem{home}/include/torch/csrc/api/include",
    f"-isystem{sysconfig.get_path('include')}", f"-L{home}/lib",
    f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
    *(f'-DPYBIND11_{name}="{value}"' for name, value in pybind.items() if value),
]))
"""


@functools.cache
def built_for(python):
    """Return the folder that holds the extension module."""
    sources = [path.read_bytes() for path in (*sorted(SOURCE.glob("*.?pp")), _SHARED)]
    key = hashlib.sha256(b"".join([subprocess.check_output([python, "-c", _VERSIONS]), *sources]))
    folder = TOOLS / "simulated-gpu" / key.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    module, partial = folder / "_simulated_gpu.so", folder / "partial"
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not module.exists():
            flags = json.loads(subprocess.check_output([python, "-c", _FLAGS]))
            command = [program("g++"), "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden"]
            libraries = ["-lc10", "-ltorch_cpu", "-ltorch_python"]
            subprocess.run(
                [*command, SOURCE / "backend.cpp", *flags, *libraries, "-o", partial], check=True
            )
            partial.rename(module)
    return folder
