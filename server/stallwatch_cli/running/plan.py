"""What ``run`` was asked to do, and the environment that this gives the job."""

import os
import re
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

import stallwatch
from stallwatch import _launch
from stallwatch_agent import mount
from stallwatch_agent.sidecar.other_jobs import OWN_JOB
from stallwatch_agent.sidecar.settings import read_settings
from stallwatch_cli.errors import UserError
from stallwatch_cli.running.launchers import Part
from stallwatch_server.text.words import printable

BOOT_FOLDER = str(Path(stallwatch.__file__).resolve().parent / "_boot")

_HOST_FINDER = "--host-discovery-script"
# Launchers put the environment on ssh's command line, where all users can read it.
_KEPT_FROM_RANKS = re.compile(r"STALLWATCH_.*(WEBHOOK|TOKEN|SECRET|KEY|PASSWORD|DATABASE|URL).*")


@dataclass(frozen=True)
class Webhook:
    url: str | None = None
    secret: str | None = None


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    variables: dict[str, str] = field(default_factory=dict)
    """The options that the sidecars need."""
    server: str | None = None
    token: str | None = None
    ca_file: Path | None = None
    webhook: Webhook = field(default_factory=Webhook)
    listen: str | None = None
    advertise: str | None = None
    save: Path | None = None
    progress: re.Pattern[str] | None = None
    flags: frozenset[str] = frozenset()
    """The options that its command line gave."""


def without_secrets(given: dict[str, str]) -> dict[str, str]:
    return {key: given[key] for key in given if not _KEPT_FROM_RANKS.fullmatch(key)}


def _name_of(command: Sequence[str]) -> str:
    """After the script, never after an argument, which may be a secret."""
    words = (word for before, word in pairwise(["", *command]) if before != _HOST_FINDER)
    scripts = [word for word in words if word.endswith((".py", ".sh")) and "=" not in word]
    if scripts and not any(character.isspace() for character in scripts[0]):
        return Path(scripts[0]).stem
    return Path(command[0]).name or "job"


def _new_job_id(name: str, given: dict[str, str]) -> str:
    stem = re.sub(r"[^A-Za-z0-9_.]+", "-", name).strip("-._")[:48] or "job"
    # A batch script that has become `run` holds no other, and keeps its id when it is requeued.
    is_batch_script = given.get("SLURM_TASK_PID") == str(os.getpid())
    is_batch_script &= "SLURM_STEP_NUM_TASKS" not in given
    number = _launch.number(given, "SLURM_JOB_ID") if is_batch_script else None
    return f"{stem}-{number or secrets.token_hex(3)}"


def job_environment(plan: Plan, given: dict[str, str], part: Part | None) -> dict[str, str]:
    environment = without_secrets(given)
    environment.pop(OWN_JOB, None)
    environment.update(plan.variables)
    if not environment.get("STALLWATCH_JOB"):
        scheduled_as = environment.get("SLURM_JOB_NAME", "stallwatch")
        is_telling = scheduled_as not in ("stallwatch", "wrap", "bash", "interactive")
        environment["STALLWATCH_JOB"] = scheduled_as if is_telling else _name_of(plan.command)
    if not environment.get("STALLWATCH_JOB_ID"):
        environment["STALLWATCH_JOB_ID"] = (part and part.job_id) or _new_job_id(
            environment["STALLWATCH_JOB"], given
        )
    if not mount.is_asked_for(plan.command):  # Ours could replace the image's.
        paths = [BOOT_FOLDER, environment.get("PYTHONPATH")]
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment["STALLWATCH_PYTHON"] = sys.executable
    environment["STALLWATCH_RUNNER"] = os.uname().nodename or "unnamed"
    if plan.ca_file:
        environment["STALLWATCH_CA_FILE"] = str(plan.ca_file.resolve())
    return environment


def check_settings(environment: dict[str, str], is_one_of_many: bool) -> None:
    try:
        read_settings(environment)
    except ValueError as error:
        raise UserError(printable(str(error))) from None
    action = environment.get("STALLWATCH_ON_STALL")
    if action == "requeue" and "SLURM_JOB_ID" not in environment:
        raise UserError("--on-stall requeue works inside a SLURM job. Elsewhere, use restart.")
    if action == "restart" and is_one_of_many:
        raise UserError(
            "--on-stall restart must start the launcher again: put `stallwatch run` before it"
        )
