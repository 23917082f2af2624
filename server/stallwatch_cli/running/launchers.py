"""Reads from a command and its environment which job it belongs to, and on which hosts."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from stallwatch import _launch
from stallwatch_cli.running.addresses import is_loopback

Environment = Mapping[str, str]

_SSH_LAUNCHER = re.compile(r"horovodrun|(mpirun|mpiexec|orterun|prterun)([._]\w+)?")
_TORCHRUN = ("torchrun", "torch.distributed.run", "torch.distributed.launch")
_HOST_LISTS = ("H", "host", "hosts")
_HOST_FILES = ("f", "hostfile", "machinefile")
_FLAGS_BEFORE_PROGRAM = ("m", "module", "no-python", "run-path", "standalone")
_TAKES_SCRIPT = re.compile(r"host-discovery-script|x|\w*(mca|env)")
_NODE_COUNTS = ("SLURM_JOB_NUM_NODES", "PBS_NUM_NODES", "GROUP_WORLD_SIZE", "HOROVOD_CROSS_SIZE")
_LOCAL_SIZES = (
    *("HOROVOD_LOCAL_SIZE", "LOCAL_WORLD_SIZE"),
    *("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"),
)
_LONGEST_HOST_FILE = 65536


@dataclass(frozen=True)
class Part:
    """One of several commands that together are the job."""

    job_id: str | None
    number: int | None
    """Its rank, or its node's. ``None`` where that is decided later."""
    is_started_by_hand: bool
    """No launcher sees to it that the first part comes, or comes once."""


def part_of(command: Sequence[str], environment: Environment) -> Part | None:
    """Say which part of a job the command is, or ``None`` where it is the whole job."""
    rank, size = _launch.identify(environment) or (0, 1)
    if size > 1:
        is_by_hand = _launch.launch_key(environment).partition("-")[0] in ("master", "")
        is_by_hand &= "TORCHELASTIC_RUN_ID" not in environment
        job_id = environment.get("STALLWATCH_JOB_ID") or _launch.shared_job_id(environment)
        return Part(job_id, rank, is_by_hand)
    # Behind srun or ssh, torchrun is the command of every node and this is still the whole job.
    is_direct = Path(command[0]).name == "torchrun" or _module_of(command) in _TORCHRUN
    options = _torchrun_options(command, environment) if is_direct else {}
    if not _is_several(options.get("nnodes")):
        return None
    meeting = options.get("rdzv-endpoint") or (
        f"{options.get('master-addr', '127.0.0.1')}:{options.get('master-port', '29500')}"
    )
    job_id = _launch.job_id_for(
        f"torchrun-{options.get('rdzv-id')}-{meeting}", environment, meeting
    )
    is_static = options.get("rdzv-backend", "static") == "static"
    number = _launch.number({"node-rank": "0", **options}, "node-rank") if is_static else None
    return Part(job_id, number, is_started_by_hand=True)


def other_nodes(command: Sequence[str], environment: Environment) -> list[str] | None:
    """The hosts that the job is said to use, or ``None`` where nothing says that it uses any.

    The list may be empty, or hold this host's own name.
    """
    hosts = _hosts_named(command)
    is_spread = hosts == []
    torchrun = _torchrun_options(command, environment)
    if _is_several(torchrun.get("nnodes")):
        meeting = torchrun.get("rdzv-endpoint") or torchrun.get("master-addr") or "localhost"
        hosts = [re.sub(r":\d+$", "", meeting)]
    _, size = _launch.identify(environment) or (0, 1)
    if size > 1:
        here = next(filter(None, (_launch.number(environment, n) for n in _LOCAL_SIZES)), size)
        is_spread |= here < size
        if "MASTER_ADDR" in environment and "TORCHELASTIC_RUN_ID" not in environment:
            hosts = [environment["MASTER_ADDR"]]
    is_spread |= any(_is_several(environment.get(name)) for name in _NODE_COUNTS)
    # On a login node, even a single task runs elsewhere.
    is_spread |= Path(command[0]).name == "srun" and "SLURMD_NODENAME" not in environment
    remote = [host for host in hosts or () if not is_loopback(host.strip("[]"))]
    return remote if remote or is_spread else None


def is_remote(command: Sequence[str]) -> bool:
    """Whether it is a launcher that may have no rank here, and waits while the job is queued."""
    hosts = _hosts_named(command)
    here = os.uname().nodename
    if hosts:
        return not all(is_loopback(host) or host == here for host in hosts)
    return hosts is not None or Path(command[0]).name == "srun"


def _is_several(count: str | None) -> bool:
    """Whether a count such as ``4``, or a range such as ``1:4``, allows more than one."""
    most = re.fullmatch(r"(?:\d+[:-])?(\d{1,9})", count or "")
    return most is not None and int(most[1]) > 1


def _module_of(command: Sequence[str]) -> str | None:
    is_python = Path(command[0]).name.startswith("python")
    return command[command.index("-m") + 1] if is_python and "-m" in command[:-1] else None


def _options(words: Sequence[str]) -> dict[str, str]:
    """Read the launcher's options, which end at the program: its own may have the same names."""
    found: dict[str, str] = {}
    name, values_due = "", 0
    for word in words:
        if word.startswith("-"):
            name, equals, value = word.lstrip("-").partition("=")
            name = name.replace("_", "-")
            found[name], values_due = value, 0 if equals else _values_taken(name)
        elif values_due and (not word.endswith((".py", ".sh")) or _TAKES_SCRIPT.fullmatch(name)):
            found[name], values_due = word, values_due - 1
        else:
            break
    return found


def _values_taken(option: str) -> int:
    """The most values that an option takes. Too few would miss the hosts; too many is safe."""
    if option in _FLAGS_BEFORE_PROGRAM:
        return 0
    return 2 if option.endswith(("mca", "env")) else 1


def _torchrun_options(command: Sequence[str], environment: Environment) -> dict[str, str]:
    for index, word in enumerate(command):
        if Path(word).name in _TORCHRUN:
            preset = {
                name[4:].lower().replace("_", "-"): value
                for name, value in environment.items()
                if name.startswith("PET_")
            }
            return preset | _options(command[index + 1 :])
    return {}


def _hosts_named(command: Sequence[str]) -> list[str] | None:
    """The hosts that an ssh launcher is given. Empty where they cannot be known yet."""
    starts = (n for n, word in enumerate(command) if _SSH_LAUNCHER.fullmatch(Path(word).name))
    words = command[next(starts, len(command)) + 1 :]
    # A colon starts another program, which may have its own hosts.
    programs = (list(each) for is_colon, each in groupby(words, ":".__eq__) if not is_colon)
    named = [hosts for each in programs if (hosts := _hosts_in(_options(each))) is not None]
    return [host for hosts in named for host in hosts] if named else None


def _hosts_in(options: Mapping[str, str]) -> list[str] | None:
    if "host-discovery-script" in options:
        return []
    if listed := next(filter(None, map(options.get, _HOST_LISTS)), None):
        entries = listed.split(",")
    elif file := next(filter(None, map(options.get, _HOST_FILES)), None):
        entries = _lines_of(Path(file))
    else:
        return None
    names = (re.match(r"\s*(?:[\w.-]+@)?([\w.-]+)", entry) for entry in entries)
    return [name[1] for name in names if name]


def _lines_of(path: Path) -> list[str]:
    try:
        if not path.is_file():  # A pipe can be read only once, and it is the launcher's.
            return []
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(_LONGEST_HOST_FILE).splitlines()
    except OSError:
        return []


def open_mpi_forwarding(environment: Environment) -> dict[str, str]:
    """Make the variables that have Open MPI pass ours to other nodes, as other launchers do.

    Its documented list cannot be used: version 4 refuses it beside the job's own ``-x``.
    """
    names = [n for n in environment if n == "PYTHONPATH" or n.startswith("STALLWATCH_")]
    nccl = ("NCCL_PROFILER_PLUGIN", "NCCL_RAS_ADDR", "NCCL_SET_THREAD_NAME")
    for_nccl = [name for name in nccl if name in environment and nccl[0] in environment]
    version_4, version_5 = (
        "OMPI_MCA_mca_base_env_list_internal",
        "PMIX_MCA_pmdl_ompi_include_envars",
    )
    return {
        version_4: ";".join(filter(None, [environment.get(version_4), *names, *for_nccl])),
        version_5: ",".join(
            [environment.get(version_5, "OPAL_*,OMPI_*"), "STALLWATCH_*,PYTHONPATH", *for_nccl]
        ),
    }
