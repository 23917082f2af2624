"""``stallwatch demo``"""

import importlib.resources
import importlib.util
import os
import shutil
import sys
import tempfile
from pathlib import Path

from stallwatch_agent.errors import UserError
from stallwatch_agent.options import RunOptions
from stallwatch_cli.messages import say
from stallwatch_cli.running import session
from stallwatch_cli.running.plan import Plan
from stallwatch_cli.server_options import command

app = command()

_RANKS = 4
_ENDED_BY_STALLWATCH = 124
# Four ranks must fit on any laptop, under MPICH and under Open MPI.
_SMALL_MACHINE = {
    "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def _mpiexec() -> str:
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    found = shutil.which("mpiexec", path=path)
    if found is None or importlib.util.find_spec("mpi4py") is None:
        raise UserError(f"the demo needs MPI: {sys.executable} -m pip install mpi4py mpich")
    return found


@app.command()
def demo() -> None:
    """Run a real MPI training job in which one rank has a shorter shard, and diagnose its hang."""
    job = [_mpiexec(), "-n", str(_RANKS), sys.executable, "train.py"]
    variables = {
        "STALLWATCH_JOB": "demo",
        "STALLWATCH_ON_STALL": "kill",
        "STALLWATCH_GRACE": "2",
        "STALLWATCH_DISABLE": "",
        **_SMALL_MACHINE,
    }
    script = importlib.resources.files("stallwatch_cli") / "demo_job.py"
    with tempfile.TemporaryDirectory(prefix="stallwatch-demo-") as folder:
        os.chdir(folder)
        Path("train.py").write_bytes(script.read_bytes())
        say(f"$ stallwatch run --on-stall kill -- mpiexec -n {_RANKS} python train.py")
        outcome = session.watch(Plan(job, RunOptions(), variables))
        os.chdir("/")
    if outcome.status != _ENDED_BY_STALLWATCH:
        raise UserError(f"the demo's job ended with status {outcome.status} before it could hang")
    say(f"\nThat train.py is {script}.\nNow put `stallwatch run --` before a command of your own.")
