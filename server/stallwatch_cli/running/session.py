"""``run`` from start to end."""

import math
import os
import time
from typing import TYPE_CHECKING, NoReturn

from stallwatch_agent.process import procfs
from stallwatch_agent.sidecar.settings import read_settings
from stallwatch_cli.running import child, launchers, link, nesting, requeue
from stallwatch_cli.running.attempt import Attempt, Outcome
from stallwatch_cli.running.child import say
from stallwatch_cli.running.launchers import Part
from stallwatch_cli.running.plan import (
    BOOT_FOLDER,
    Plan,
    check_settings,
    job_environment,
    without_secrets,
)

if TYPE_CHECKING:
    from stallwatch_cli.running.narrator import Narrator

_OTHER_RANKS_AWAITED_S = 3.0
_OTHER_NODES_AWAITED_S = 6.0
_PAGES_AWAITED_S = 120.0
_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "KUBERNETES_SERVICE_HOST")
_CONTAINER_INITS = ("tini", "docker-init", "dumb-init", "catatonit")


def _leads(plan: Plan, part: Part | None, job_id: str) -> bool:
    """Of a job's many ``run``s, one speaks, and holds the embedded server."""
    if part is None or part.job_id is None:
        return True
    if part.number is None or (part.is_started_by_hand and not plan.server):
        return link.wins_lead(job_id)
    return part.number == 0


def _connect(plan: Plan, given: dict[str, str], job_id: str, leads: bool, alone: bool) -> link.Link:
    if plan.server:
        from stallwatch_cli.running import central

        return central.connect(plan.server, plan, job_id, leads, alone)
    if leads:
        return link.embed(job_id, plan, launchers.other_nodes(plan.command, given))
    return link.follow_leader(job_id)


def run(plan: Plan) -> NoReturn:
    child.exit_like(watch(plan).status)


def _run_inside(plan: Plan, given: dict[str, str]) -> NoReturn:
    if nesting.is_own_job(given, plan.flags):
        nesting.start_apart(given, BOOT_FOLDER)
    part = launchers.part_of(plan.command, given)
    if plan.flags and not (part and part.number):
        ignored = ", ".join(f"--{flag}" for flag in sorted(plan.flags))
        say(
            f"stallwatch: an outer `run` watches this command already, so {ignored} has no effect. "
            "Pass --job to make it a job of its own."
        )
    child.become(plan.command, given)


def _ends_all_processes(environment: dict[str, str]) -> bool:
    """Whether nothing that ``run`` leaves behind will outlive it."""
    parent = procfs.stat(os.getppid())
    is_container = os.getpid() == 1 or (parent is not None and parent.name in _CONTAINER_INITS)
    return is_container or any(name in environment for name in _SCHEDULERS)


def watch(plan: Plan) -> Outcome:
    given = child.original_environment()
    if nesting.is_inside_a_job(given):
        _run_inside(plan, given)
    part = None if nesting.is_whole_job(given) else launchers.part_of(plan.command, given)
    environment = job_environment(plan, given, part)
    check_settings(environment, part is not None)
    if environment.get("STALLWATCH_ON_STALL") == "requeue":
        environment["STALLWATCH_REQUEUES"] = str(requeue.requeues_so_far(environment))
    unwatched = without_secrets(given)
    job_id = environment["STALLWATCH_JOB_ID"]
    leads = _leads(plan, part, job_id)
    try:
        connection = _connect(plan, given, job_id, leads, part is None)
    except OSError as error:
        say(f"stallwatch: cannot start its server ({error}), so the job runs unwatched")
        child.become(plan.command, unwatched)
    except link.NoLeader as error:
        say(f"stallwatch: a command on {os.uname().nodename} runs unwatched, since {error}.")
        child.become(plan.command, unwatched)
    environment["STALLWATCH_SERVER"] = connection.url
    environment["STALLWATCH_REPORT_TOKEN"] = connection.report_token
    environment.update(nesting.marks(given, environment))
    if not connection.is_loopback():
        environment.update(launchers.open_mpi_forwarding(environment))
    return _Session(plan, connection, environment, leads, part is None).run(unwatched)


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
        self._has_awaited_pages = False
        self._supervisor = child.Supervisor()
        self._leads = leads
        self._narrator: Narrator | None = None

    def started(self) -> None:
        """Begin to follow the job. The models are slow to load, so the job does not wait."""
        if self._leads and not self._narrator:  # Of many `run`s, only the first speaks.
            from stallwatch_cli.running.narrator import Narrator

            job_id = self._environment["STALLWATCH_JOB_ID"]
            self._narrator = Narrator(self._link, job_id, self._plan.save)

    def tell(self, topic: str, text: str) -> None:
        if self._narrator:
            self._narrator.say_once(topic, text)
        elif self._leads:
            say(f"stallwatch: {text}")

    def look_closely(self) -> None:
        if self._narrator:
            self._narrator.look_closely()

    def save_evidence(self) -> None:
        if self._narrator:
            self._narrator.save_evidence()

    def await_pages(self) -> None:
        deadline = time.monotonic() + _PAGES_AWAITED_S
        while (pages := self._link.pages()).is_retrying and time.monotonic() < deadline:
            if self._supervisor.is_cancelled():
                return
            reasons = "; ".join(pages.undelivered)
            self.tell("waiting", f"waiting up to 2 min for a page to be delivered ({reasons})")
            time.sleep(0.5)
        self._has_awaited_pages = True

    def patience_s(self) -> float:
        """An embedded server may still be starting."""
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
            may_wait = not (self._has_awaited_pages or outcome.was_cancelled)
            if may_wait and _ends_all_processes(self._environment):
                self.await_pages()
            if self._narrator:
                self._narrator.finish()
        finally:
            pages = self._link.close()
            for reason in pages.undelivered:
                self.tell(reason, f"page not delivered: {reason}")
            if pages.is_retrying and not _ends_all_processes(self._environment):
                self.tell("retrying", "it will be tried again for 10 min, in the background")
            self._supervisor.close()
        if outcome.ended_to == "finish":
            self.tell("end", f"ended the finished job, with status {outcome.status}")
        elif outcome.ended_to:
            self.tell("end", f"ended the stalled job{self._why_not_again()}")
        return outcome

    def _why_not_again(self) -> str:
        asked = self._environment.get("STALLWATCH_ON_STALL")
        is_spent = asked != read_settings(self._environment).job.options.on_stall
        return ": --max-restarts is used up" if asked and is_spent else ""

    def _run_attempts(self, given: dict[str, str]) -> Outcome:
        restarts = 0
        while True:
            try:
                attempt = Attempt(dict(self._environment), self._alone, self)
            except OSError as error:
                say(f"stallwatch: no shared memory to use ({error}), so the job runs unwatched")
                if self._narrator:
                    self._narrator.stop()
                self._narrator = None
                process = self._supervisor.start(self._plan.command, given)
                return Outcome(self._supervisor.wait(process, _nothing, _nothing), "", False)
            plan = self._plan
            outcome = attempt.run(self._supervisor, plan.command, plan.progress)
            if outcome.ended_to != "restart" or self._supervisor.is_cancelled():
                return outcome
            restarts += 1
            self._await_other_ranks(outcome)
            if self._narrator:
                self._narrator.catch_up()
            say(f"stallwatch: starting the command again (restart {restarts})")
            self._environment["STALLWATCH_RESTARTS"] = str(restarts)
            self._environment.update(nesting.marks(given, self._environment))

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
            state = narrator.document.job.state if narrator.document else "unknown"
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
