"""A sidecar's settings. They come from the environment, which launchers forward to all nodes."""

import os
import pwd
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from stallwatch._launch import number
from stallwatch_agent.wire.base import clip
from stallwatch_agent.wire.quantities import parse_duration, parse_share
from stallwatch_agent.wire.report import JOB_ID_PATTERN, NEVER_S, JobInfo, JobOptions

DEFAULT_GRACE_S = 10.0
DEFAULT_MAX_RESTARTS = 3

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    job_id: str
    job: JobInfo
    server: str
    host: str
    token: str = ""
    ca_file: str | None = None
    grace_s: float = DEFAULT_GRACE_S


def _user() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return str(os.getuid())


def _value(environment: Mapping[str, str], name: str, parse: Callable[[str], T]) -> T | None:
    try:
        return parse(environment[name]) if environment.get(name) else None
    except ValueError as error:
        flag = name.removeprefix("STALLWATCH_").lower().replace("_", "-")
        raise ValueError(f"--{flag}: {error}") from None


def _total(environment: Mapping[str, str], *names: str) -> int:
    return sum(number(environment, name) or 0 for name in names)


def _parse_act_after(text: str) -> float:
    try:
        return NEVER_S if text.strip().lower() == "never" else parse_duration(text)
    except ValueError as error:
        raise ValueError(f"{error}, nor the word never") from None


def _options(environment: Mapping[str, str]) -> JobOptions:
    stall_after = _value(environment, "STALLWATCH_STALL_AFTER", parse_duration)
    on_stall, end_after = environment.get("STALLWATCH_ON_STALL"), 0
    warn_after = number(environment, "HOROVOD_STALL_CHECK_TIME_SECONDS")
    shut_down_after = number(environment, "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS") or 0
    # As in Horovod, a time that comes before the warning is ignored.
    if not on_stall and shut_down_after >= (warn_after or 60):
        on_stall, end_after = "kill", shut_down_after
    allowed = number(environment, "STALLWATCH_MAX_RESTARTS")
    restarts = _total(environment, "STALLWATCH_RESTARTS", "STALLWATCH_REQUEUES")
    act_after = _value(environment, "STALLWATCH_ACT_AFTER", _parse_act_after)
    is_spent = restarts >= (DEFAULT_MAX_RESTARTS if allowed is None else allowed)
    chosen = {
        "stall_after": stall_after or warn_after or None,
        "busy_after": _value(environment, "STALLWATCH_BUSY_AFTER", parse_duration),
        "imbalance": _value(environment, "STALLWATCH_IMBALANCE", parse_share),
        "straggler_cost": _value(environment, "STALLWATCH_STRAGGLER_COST", parse_share),
        "on_stall": "kill" if is_spent and on_stall in ("restart", "requeue") else on_stall,
        "on_exit_hang": environment.get("STALLWATCH_ON_EXIT_HANG"),
        "act_after": act_after or end_after or None,
        "end_after": end_after,
    }
    try:
        given = {key: value for key, value in chosen.items() if value not in (None, "")}
        return msgspec.convert(given, JobOptions)
    except msgspec.ValidationError as error:
        problem, _, field = str(error).partition(" - at `$.")
        option = field.rstrip("`").replace("_", "-")
        raise ValueError(f"--{option}: {problem.replace('`', '')}") from None


def _token(environment: Mapping[str, str]) -> str:
    if path := environment.get("STALLWATCH_REPORT_TOKEN_FILE"):
        try:
            with open(path, encoding="utf-8-sig") as file:
                return file.read(4096).strip()
        except (OSError, UnicodeError) as error:
            raise ValueError(f"STALLWATCH_REPORT_TOKEN_FILE: {error}") from None
    return environment.get("STALLWATCH_REPORT_TOKEN", "")


def host_name(environment: Mapping[str, str]) -> str:
    own = os.uname().nodename
    # Through ssh, launchers bring the batch node's name along to every other node.
    is_forwarded = environment.get("STALLWATCH_RUNNER", own) != own
    is_in_step = "SLURM_STEP_NUM_TASKS" in environment
    scheduled = environment.get("SLURMD_NODENAME") if is_in_step or not is_forwarded else None
    return clip(environment.get("STALLWATCH_HOST") or scheduled or own)


def read_settings(environment: Mapping[str, str]) -> Settings:
    """A ``ValueError`` names the variable that is wrong."""
    job_id = environment.get("STALLWATCH_JOB_ID", "")
    if not re.fullmatch(JOB_ID_PATTERN, job_id):
        raise ValueError("STALLWATCH_JOB_ID must be 1 to 128 letters, digits, dots, _ or -")

    def text(name: str) -> str | None:
        return clip(environment.get(name, "")) or None

    return Settings(
        job_id=job_id,
        job=JobInfo(
            name=text("STALLWATCH_JOB") or text("SLURM_JOB_NAME") or job_id,
            user=clip(_user()),
            restarts=_total(environment, "SLURM_RESTART_COUNT", "STALLWATCH_RESTARTS"),
            scheduler_id=text("SLURM_JOB_ID"),
            partition=text("SLURM_JOB_PARTITION"),
            account=text("SLURM_JOB_ACCOUNT"),
            options=_options(environment),
        ),
        server=environment.get("STALLWATCH_SERVER", ""),
        host=host_name(environment),
        token=_token(environment),
        ca_file=environment.get("STALLWATCH_CA_FILE") or None,
        grace_s=_value(environment, "STALLWATCH_GRACE", parse_duration) or DEFAULT_GRACE_S,
    )
