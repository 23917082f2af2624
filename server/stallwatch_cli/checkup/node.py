"""Checks the launcher, the sidecar's Python and the node's shared memory."""

import os
import tempfile
from collections.abc import Mapping

import stallwatch
from stallwatch import _launch, _node
from stallwatch import _layout as layout
from stallwatch_cli.checkup.result import Result

_LAUNCHERS = {
    "gloo": "horovodrun with Gloo",
    "torchrun": "torchrun",
    "hydra": "MPICH's mpiexec",
    "pmix": "Open MPI's mpiexec",
    "slurm": "srun",
}
_LOCAL_RANKS = (
    *("HOROVOD_LOCAL_RANK", "LOCAL_RANK"),
    *("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID"),
)
_FULL_RECORDS_WANTED = 8


def speaks_for_node(environment: Mapping[str, str]) -> bool:
    numbers = (_launch.number(environment, name) for name in _LOCAL_RANKS)
    local_rank = next((number for number in numbers if number is not None), 0)
    return local_rank == 0 or _launch.identify(environment) is None


def check_launcher(environment: Mapping[str, str]) -> Result:
    place = _launch.identify(environment)
    if place is None:
        return Result("launcher", "ok", "none; put yours before this command to check every node")
    kind = _launch.launch_key(environment).partition("-")[0]
    name = _LAUNCHERS.get("torchrun" if "TORCHELASTIC_RUN_ID" in environment else kind)
    what = f"{name or 'variables'}, rank {place[0]} of {place[1]}"
    if "STALLWATCH_RUNNER" in environment and not stallwatch._watched:
        return Result(
            "launcher",
            "failed",
            f"{what}; the probe of `stallwatch run` did not get here",
            "have the launcher pass on PYTHONPATH; install stallwatch at one path on all nodes.",
        )
    if job_id := environment.get("STALLWATCH_JOB_ID") or _launch.shared_job_id(environment):
        return Result("launcher", "ok", f"{what}, job id {job_id}")
    return Result(
        "launcher",
        "partly",
        f"{what}; nothing tells which ranks belong together",
        "put `stallwatch run` before the launcher, or give all ranks one STALLWATCH_JOB_ID.",
    )


def check_sidecar(environment: Mapping[str, str]) -> Result | None:
    python = environment.get("STALLWATCH_PYTHON")
    if not python or os.access(python, os.X_OK):
        return None
    return Result(
        "sidecar",
        "failed",
        f"{python} is not on this node, so no sidecar starts",
        "install stallwatch at one path on all nodes, or run `stallwatch sidecar` here.",
    )


def check_shared_memory(environment: Mapping[str, str]) -> Result:
    root = _node.shared_root(environment)
    advice = "make room there, or set STALLWATCH_SHM_DIR to a folder on a local disk."
    try:
        with tempfile.TemporaryFile(dir=root) as file:
            os.posix_fallocate(file.fileno(), 0, layout.HEAD_BYTES)
        status = os.statvfs(root)
    except OSError as error:
        return Result("memory", "failed", f"{root}: {error.strerror}", advice)
    free = status.f_bavail * status.f_frsize
    what = f"{root} has {free / 2**20:,.0f} MiB free"
    if status.f_blocks and free < _FULL_RECORDS_WANTED * layout.TOTAL_BYTES:
        most = f"{layout.TOTAL_BYTES / 2**20:.1f} MiB"
        return Result("memory", "partly", f"{what}, and a rank may need {most}", advice)
    return Result("memory", "ok", what)
