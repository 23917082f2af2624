"""What the probe adds to a rank's first collective, from a file of 5,000 lines. Target: 1 ms.

Watched and bare processes alternate, and each times that one call.
"""

import statistics
import subprocess
import tempfile
from pathlib import Path

from tests.support import jobs
from tests.support.tools import STALLWATCH

_LINES, _PAIRS = 5000, 15
_FRAMEWORKS = {
    "mpi4py": ("from mpi4py import MPI", "MPI.COMM_WORLD.allreduce(1)"),
    "torch": (
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "values = torch.ones(4)",
        "dist.all_reduce(values)",
    ),
    # Only the submission is timed, since completion waits for Horovod's next cycle.
    "horovod": (
        "import torch, horovod.torch as hvd\nhvd.init()\nvalues = torch.ones(4)",
        "hvd.allreduce_async(values, name='first')",
    ),
}
_FILLER = """
def helper_{number}(rows):
    for row in rows:
        if row > {number}:
            yield row
"""
_ENDING = """
def train():
    for _ in range(1):
        began = time.perf_counter()
        {collective}
        print(time.perf_counter() - began)

train()
"""


def script(setup, collective):
    count = _LINES // _FILLER.count("\n")
    filler = "".join(_FILLER.format(number=number) for number in range(count))
    return f"import time\n{setup}\n{filler}{_ENDING.format(collective=collective)}"


def measure(folder, framework):
    (folder / "long.py").write_text(script(*_FRAMEWORKS[framework]))
    launch = jobs.launcher(framework, 1)
    environment = jobs.job_environment(folder, **launch.variables)

    def seconds(*prefix):
        command = [*prefix, *launch.command, "long.py"]
        done = subprocess.run(command, env=environment, cwd=folder, capture_output=True, check=True)
        return float(done.stdout)

    pairs = [(seconds(), seconds(STALLWATCH, "run", "--")) for _ in range(_PAIRS)]
    return map(statistics.median, zip(*pairs, strict=True))


def main():
    print(f"{'':<10}{'bare':>11}{'added':>11}")
    with tempfile.TemporaryDirectory() as name:
        for framework in _FRAMEWORKS:
            bare, watched = measure(Path(name), framework)
            print(f"{framework:<10}{bare * 1e3:>8.2f} ms{(watched - bare) * 1e3:>8.2f} ms")


if __name__ == "__main__":
    main()
