"""``run`` from start to end."""

import math
import os
import re
import secrets
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

import stallwatch
from stallwatch import _launch
from stallwatch_agent import mount
from stallwatch_agent.sidecar.settings import read_settings
from stallwatch_cli.errors import UserError
from stallwatch_cli.running import child, launchers, link
from stallwatch_cli.running.attempt import Attempt, Outcome
from stallwatch_cli.running.child import say
from stallwatch_cli.running.launchers import Part
from stallwatch_cli.running.narrator import Narrator
from stallwatch_server.headlines import printable

BOOT_FOLDER = str(Path(stallwatch.__file__).resolve().parent / "_boot")

# Launchers put the environment on ssh's command line, where all users can read it.
_KEPT_FROM_RANKS = re.compile(r"STALLWATCH_.*(WEBHOOK|TOKEN|SECRET|KEY|PASSWORD|DATABASE|URL).*")
_OTHER_RANKS_AWAITED_S = 3.0
_OTHER_NODES_AWAITED_S = 6.0


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    variables: dict[str, str] = field(default_factory=dict)
    """The options that the sidecars need."""
    server: str | None = None
    token: str | None = None
    ca_file: Path | None = None
    webhook: link.Webhook = field(default_factory=link.Webhook)
    listen: str | None = None
    advertise: str | None = None
    save: Path | None = None
    progress: re.Pattern[str] | None = None


def name_of(command: Sequence[str]) -> str:
    """After the script, never after an argument, which may be a secret."""
    scripts = [word for word in command if word.endswith((".py", ".sh")) and "=" not in word]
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


def _job_environment(plan: Plan, given: dict[str, str], part: Part | None) -> dict[str, str]:
    environment = {key: given[key] for key in given if not _KEPT_FROM_RANKS.fullmatch(key)}
    environment.update(plan.variables)
    if not environment.get("STALLWATCH_JOB"):
        scheduled_as = environment.get("SLURM_JOB_NAME", "stallwatch")
        is_telling = scheduled_as not in ("stallwatch", "wrap", "bash", "interactive")
        environment["STALLWATCH_JOB"] = scheduled_as if is_telling else name_of(plan.command)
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


def _check(environment: dict[str, str], is_one_of_many: bool) -> None:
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


def _leads(plan: Plan, part: Part | None, job_id: str) -> bool:
    """Of a job's many ``run``s, one speaks, and holds the embedded server."""
    if part is None or part.job_id is None:
        return True
    if part.number is None or (part.is_started_by_hand and not plan.server):
        return link.wins_lead(job_id)
    return part.number == 0


def _connect(plan: Plan, given: dict[str, str], job_id: str, leads: bool) -> link.Link:
    if plan.server:
        connection = link.central(job_id, plan.server, plan.token, plan.ca_file, leads)
        if plan.webhook.url and leads:
            link.relay(connection, job_id, plan.webhook)
        return connection
    if leads:
        hosts = launchers.other_nodes(plan.command, given)
        return link.embed(job_id, plan.webhook, plan.listen, plan.advertise, hosts)
    return link.follow_leader(job_id)


def run(plan: Plan) -> NoReturn:
    child.exit_like(watch(plan).status)


def watch(plan: Plan) -> Outcome:
    given = child.original_environment()
    if given.get("STALLWATCH_RUNNER"):
        child.become(plan.command, given)  # An outer `run` watches already.
    part = launchers.part_of(plan.command, given)
    environment = _job_environment(plan, given, part)
    _check(environment, part is not None)
    job_id = environment["STALLWATCH_JOB_ID"]
    leads = _leads(plan, part, job_id)
    try:
        connection = _connect(plan, given, job_id, leads)
    except OSError as error:
        say(f"stallwatch: cannot start its server ({error}), so the job runs unwatched")
        child.become(plan.command, given)
    except link.NoLeader as error:
        say(f"stallwatch: a command on {os.uname().nodename} runs unwatched, since {error}.")
        child.become(plan.command, given)
    environment["STALLWATCH_SERVER"] = connection.url
    environment["STALLWATCH_REPORT_TOKEN"] = connection.report_token
    if not connection.is_loopback():
        environment.update(launchers.open_mpi_forwarding(environment))
    return _Session(plan, connection, environment, leads, part is None).run(given)


class _Session:
    def __init__(
        self,
        plan: Plan,
        connection: link.Link,
        environment: dict[str, str],
        leads: bool,
        alone: bool,
    ) -> None:
        self._plan = plan
        self._link = connection
        self._environment = environment
        self._alone = alone
        self._supervisor = child.Supervisor()
        job_id = environment["STALLWATCH_JOB_ID"]
        # Of many `run`s under one launcher, only the first speaks.
        self._narrator = Narrator(connection, job_id, plan.save) if leads else None

    def _tell(self, topic: str, text: str) -> None:
        if self._narrator:
            self._narrator.say_once(topic, text)

    def _save_evidence(self) -> None:
        if self._narrator:
            self._narrator.save_evidence()

    def _patience(self) -> float:
        """For the last report. An embedded server may still be starting."""
        if self._narrator and not self._narrator.is_reachable:
            return 0.5
        return 20.0 if self._link.is_embedded else 3.0

    def run(self, given: dict[str, str]) -> Outcome:
        try:
            outcome = self._run_attempts(given)
            self._await_other_ranks(outcome)
        except OSError as error:
            if self._narrator:
                self._narrator.stop()
            child.cannot_run(self._plan.command, error)
        else:
            if self._narrator:
                self._narrator.finish()
        finally:
            for reason in self._link.close():
                self._tell(reason, f"page not delivered: {reason}")
            self._supervisor.close()
        if outcome.ended_to == "finish":
            self._tell("end", f"ended the finished job, with status {outcome.status}")
        elif outcome.ended_to:
            self._tell("end", f"ended the stalled job{self._why_not_again()}")
        return outcome

    def _why_not_again(self) -> str:
        asked = self._environment.get("STALLWATCH_ON_STALL")
        is_spent = asked != read_settings(self._environment).job.options.on_stall
        return ": --max-restarts is used up" if asked and is_spent else ""

    def _run_attempts(self, given: dict[str, str]) -> Outcome:
        restarts = 0
        while True:
            try:
                attempt = Attempt(
                    dict(self._environment), self._tell, self._alone, self._save_evidence
                )
            except OSError as error:
                say(f"stallwatch: no shared memory to use ({error}), so the job runs unwatched")
                if self._narrator:
                    self._narrator.stop()
                self._narrator = None
                process = self._supervisor.start(self._plan.command, given)
                return Outcome(self._supervisor.wait(process, _nothing, _nothing), "", False)
            plan = self._plan
            outcome = attempt.run(self._supervisor, plan.command, plan.progress, self._patience)
            if outcome.ended_to != "restart" or self._supervisor.is_cancelled():
                return outcome
            restarts += 1
            self._await_other_ranks(outcome)
            if self._narrator:
                self._narrator.catch_up()
            say(f"stallwatch: starting the command again (restart {restarts})")
            self._environment["STALLWATCH_RESTARTS"] = str(restarts)

    def _await_other_ranks(self, outcome: Outcome) -> None:
        """This ``run`` speaks for all, and may hold the server that other nodes still need.

        After one rank's success the launcher waits for the rest anyway. A failure it must hear of
        soon.
        """
        narrator = self._narrator
        if narrator is None or (
            self._alone and self._link.is_embedded and self._link.is_loopback()
        ):
            return
        began = time.monotonic()
        while narrator.is_reachable:
            narrator.catch_up()
            state = narrator.document["job"]["state"] if narrator.document else "unknown"
            if state in ("finished", "failed"):
                return
            if time.monotonic() - began > self._others_awaited_s(outcome, state):
                return
            time.sleep(0.2)

    def _others_awaited_s(self, outcome: Outcome, state: str) -> float:
        if self._supervisor.is_cancelled():
            return _OTHER_RANKS_AWAITED_S
        if outcome.ended_to:
            return read_settings(self._environment).grace_s + _OTHER_NODES_AWAITED_S
        if self._alone:
            return 0.0 if state == "unknown" else _OTHER_NODES_AWAITED_S
        return _OTHER_RANKS_AWAITED_S if outcome.status or state == "unknown" else math.inf


def _nothing() -> None:
    pass
