"""``stallwatch sidecar``"""

import os
from pathlib import Path
from typing import Annotated

import stallwatch
from stallwatch import _node
from stallwatch_agent import mount
from stallwatch_agent.errors import UserError
from stallwatch_agent.options import ServerAccess
from stallwatch_agent.sidecar.settings import read_settings
from stallwatch_agent.wire.log_file import start_log
from stallwatch_cli.client import connect
from stallwatch_cli.messages import tell
from stallwatch_cli.node_service import NodeService
from stallwatch_cli.options import is_disabled
from stallwatch_cli.server_options import option, with_access


def _copy_probe(folder: Path, job_id: str | None) -> Path:
    """Copy the probe there, and return the folder for ``PYTHONPATH``."""
    source, copy = Path(stallwatch.__file__).resolve().parent, folder.resolve() / "stallwatch"
    if copy.is_relative_to(source) or (copy.exists() and not (copy / "_boot").is_dir()):
        raise UserError(f"--copy-probe: {copy} is in use: choose another folder")
    os.umask(0o022)  # The job may run as another user.
    try:
        mount.furnish(copy.parent, {**os.environ, "STALLWATCH_JOB_ID": job_id or ""})
    except OSError as error:
        raise UserError(f"--copy-probe: {error}") from None
    return copy / "_boot"


def _jobs_meant(job_id: str | None) -> dict[str, str]:
    if job_id:
        only, names = {"STALLWATCH_JOB_ID": job_id}, ["SLURMD_NODENAME"]
    else:
        only, names = {}, ["SLURM_JOB_ID", "SLURMD_NODENAME"]
    return only | {name: os.environ[name] for name in names if name in os.environ}


@with_access
def app(
    access: ServerAccess,
    job_id: Annotated[str | None, option("job-id", "Watch this job alone.", "ID")] = None,
    once: Annotated[bool, option("once", "Exit when the job has left this node.")] = False,
    copy_probe: Annotated[
        Path | None,
        option("copy-probe", "Only copy the probe here, and print the job's PYTHONPATH.", "DIR"),
    ] = None,
    log_file: Annotated[Path | None, option("log_file", "Log decisions here.", "FILE")] = None,
) -> None:
    """Watch this node's ranks from beside the job: in a pod, a service or a SLURM step.

    It serves the jobs that have the probe on their PYTHONPATH and were not started by `run`:
    your own, or as root those of all users. Inside a SLURM job it serves that job alone.
    """
    if copy_probe:
        print(_copy_probe(copy_probe, job_id))
        return
    if not access.server:
        raise UserError("say where reports go: stallwatch sidecar --server http://monitor:8642")
    start_log(log_file, "sidecar")
    client = connect(access)
    environment = {
        **os.environ,
        "STALLWATCH_SERVER": client.url,
        "STALLWATCH_CA_FILE": access.ca_file or "",
        "STALLWATCH_LOG_FILE": str(log_file.absolute()) if log_file else "",
    }
    read_settings({**environment, "STALLWATCH_JOB_ID": job_id or "any"})
    root = _node.shared_root(environment)
    if not (os.path.isabs(root) and os.path.isdir(root) and os.access(root, os.R_OK | os.X_OK)):
        raise UserError(
            f"cannot read {root}. STALLWATCH_SHM_DIR must be the full path "
            "of the shared memory that the job uses."
        )
    if is_disabled():
        tell("STALLWATCH_DISABLE is set, so nothing is watched")
        return
    tell(f"looking for {job_id or 'jobs'} in {root}, for {client.url}")
    NodeService(client, environment, _jobs_meant(job_id)).run(once)
