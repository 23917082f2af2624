"""Carries ``run`` from start to end: connects to a server, runs each attempt, and takes leave."""

import logging
import math
import os
import time
from typing import TYPE_CHECKING

from stallwatch import _launch
from stallwatch_agent.process import procfs
from stallwatch_agent.sidecar.settings import read_settings
from stallwatch_agent.wire.log_file import start_log, swallowing
from stallwatch_cli.messages import tell, tell_once
from stallwatch_cli.running import child, launchers, link, nesting
from stallwatch_cli.running.attempt import Attempt, Outcome
from stallwatch_cli.running.launchers import Part
from stallwatch_cli.running.plan import Plan, job_environment, without_secrets
from stallwatch_cli.running.recovery import Recovery, open_page

if TYPE_CHECKING:
    from stallwatch_cli.running.console import Console
    from stallwatch_server.document.model import Incident

_log = logging.getLogger(__name__)
_OTHER_RANKS_AWAITED_S = 3.0
_OTHER_NODES_AWAITED_S = 6.0
_PAGES_AWAITED_S = 120.0
_SCHEDULERS = ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "KUBERNETES_SERVICE_HOST")
_CONTAINER_INITS = ("tini", "docker-init", "dumb-init", "catatonit")


def watch(plan: Plan) -> Outcome:
    start_log(log_file := plan.options.log_file, "run")
    given = child.original_environment()
    if given.get("STALLWATCH_RUNNER"):
        nesting.run_inside_a_job(plan, given)
    part = None if nesting.is_whole_job(given) else launchers.part_of(plan.command, given)
    environment = job_environment(plan, given, part)
    job_id, unwatched = environment["STALLWATCH_JOB_ID"], without_secrets(given)
    leads = _leads(plan, part, job_id)
    _log.info("running %s of %s", "the lead" if leads else "a part", job_id)
    if leads and log_file and not os.access(log_file, os.W_OK):
        tell(f"cannot write {log_file}, so the job runs without a log")
    try:
        if plan.options.server:
            from stallwatch_cli.running import central

            connection = central.link_to(plan, job_id, leads, part is None)
        elif leads:
            connection = link.embed(job_id, plan, launchers.other_nodes(plan.command, given))
        else:
            connection = link.follow_leader(job_id)
    except OSError as error:
        tell(f"cannot start its server ({error}), so the job runs unwatched")
        child.become(plan.command, unwatched)
    except link.NoLeader as error:
        tell(f"a command on {os.uname().nodename} runs unwatched, since {error}.")
        child.become(plan.command, unwatched)
    _log.info("its server is at %s", connection.url)
    environment["STALLWATCH_SERVER"] = connection.url
    environment["STALLWATCH_REPORT_TOKEN"] = connection.report_token
    environment.update(nesting.marks(given, environment))
    if not connection.is_loopback():
        environment.update(launchers.open_mpi_forwarding(environment))
    return _Session(plan, connection, environment, leads, part is None).run(unwatched)


def _leads(plan: Plan, part: Part | None, job_id: str) -> bool:
    """Whether this is the one of a job's ``run``s that speaks, and holds the embedded server."""
    if part is None or part.job_id is None:
        return True
    if part.number is None or (part.is_started_by_hand and not plan.options.server):
        return link.wins_lead(job_id)
    return part.number == 0


def _ends_all_processes(environment: dict[str, str]) -> bool:
    """Whether nothing that ``run`` leaves behind will outlive it."""
    parent = procfs.stat(os.getppid())
    is_container = os.getpid() == 1 or (parent is not None and parent.name in _CONTAINER_INITS)
    return is_container or any(name in environment for name in _SCHEDULERS)


class _Session:
    def __init__(
        self, plan: Plan, server: link.Link, environment: dict[str, str], leads: bool, alone: bool
    ) -> None:
        self._plan = plan
        self._link = server
        self._environment = environment
        self._leads = leads
        self._alone = alone
        self._grace_s = read_settings(environment).options.grace
        self._has_awaited_pages = False
        self._supervisor = child.Supervisor()
        self._console: Console | None = None
        self._recovery = Recovery(environment)

    def run(self, unwatched: dict[str, str]) -> Outcome:
        ends_all = _ends_all_processes(self._environment)
        try:
            outcome = self._run_attempts(unwatched)
        except OSError as error:
            child.cannot_run(self._plan.command, error)
        else:
            if ends_all and not (self._has_awaited_pages or outcome.was_cancelled):
                self._await_pages()
            if self._console:
                self._console.finish()
        finally:
            pages = self._link.close()
            for reason in pages.undelivered:
                tell_once(f"page not delivered: {reason}")
            if pages.is_retrying and not ends_all:
                tell("it will be tried again for 10 min, in the background")
            self._supervisor.close()
        if self._leads and outcome.ended_to == "finish":
            tell(f"ended the finished job, with status {outcome.status}")
        elif self._leads and outcome.ended_to:
            settings = read_settings(self._environment)
            is_spent = settings.options.on_stall not in (None, settings.job.options.on_stall)
            tell(f"ended the stalled job{': --max-restarts is used up' if is_spent else ''}")
        return outcome

    def _run_attempts(self, unwatched: dict[str, str]) -> Outcome:
        supervisor, environment, restarts = self._supervisor, self._environment, 0
        while True:
            try:
                attempt = Attempt(
                    environment, self._alone, supervisor, self._on_alert, self._before_ending
                )
            except OSError as error:
                tell(f"no shared memory to use ({error}), so the job runs unwatched")
                return Outcome(supervisor.wait(supervisor.start(self._plan.command, unwatched)))
            attempt.start(self._plan)
            if self._leads and not self._console:
                # The document's models are slow to load, and by now the job is not kept waiting.
                with swallowing(Exception, "cannot follow the job"):
                    from stallwatch_cli.running import console

                    job_id = environment["STALLWATCH_JOB_ID"]
                    self._console = console.Console(self._link, job_id, self._plan.options.save)
            outcome = attempt.finish(self._grace_s, self._patience_s)
            self._await_other_ranks(outcome)
            if supervisor.is_cancelled():
                return outcome
            if outcome.status and not outcome.ended_to:
                self._requeue_after_a_crash()
            if outcome.ended_to != "restart" or self._recovery.has_given_up:
                return outcome
            restarts += 1
            if self._console:
                self._console.catch_up()
            tell(f"starting the command again (restart {restarts})")
            environment["STALLWATCH_RESTARTS"] = str(restarts)
            environment.update(nesting.marks(unwatched, environment))

    def _on_alert(self) -> None:
        if self._console:
            self._console.look_closely()

    def _before_ending(self, action: str) -> None:
        if self._console:
            self._console.save_evidence()
        page = open_page(self._console.document if self._console else None)
        is_due = action in ("restart", "requeue") and self._recovery.is_worth_it(page)
        if is_due and action == "requeue":
            self._requeue(page)

    def _requeue_after_a_crash(self) -> None:
        """A machine's fault often ends the job before it can stall."""
        if self._console and read_settings(self._environment).job.options.on_stall == "requeue":
            self._console.save_evidence()
            page = open_page(self._console.document)
            if page and page.fault_in == "machine" and self._recovery.is_worth_it(page):
                self._requeue(page)

    def _requeue(self, page: "Incident | None") -> None:
        place = None if self._alone else _launch.identify(self._environment)
        if place is None or place[0] == 0:
            self._await_pages()  # SLURM is about to end whoever sends them.
            self._recovery.requeue(page)

    def _patience_s(self) -> float:
        """How long to wait for the last report. An embedded server may still be starting."""
        if self._console and not self._console.is_reachable:
            return 0.5
        return 20.0 if self._link.is_embedded else 3.0

    def _await_pages(self) -> None:
        self._has_awaited_pages = True
        deadline = time.monotonic() + _PAGES_AWAITED_S
        while (pages := self._link.pages()).is_retrying and time.monotonic() < deadline:
            if self._supervisor.is_cancelled():
                return
            reasons = "; ".join(pages.undelivered)
            tell_once(f"waiting up to 2 min for a page to be delivered ({reasons})", "waiting")
            time.sleep(0.5)

    def _await_other_ranks(self, outcome: Outcome) -> None:
        """Wait for the rest of the job: this ``run`` speaks for it, and may hold its server.

        After one rank's success the launcher waits for the rest anyway. A failure it must hear of
        soon.
        """
        console, began = self._console, time.monotonic()
        is_all_here = self._alone and self._link.is_embedded and self._link.is_loopback()
        while console and console.is_reachable and not is_all_here:
            console.catch_up()
            state = console.document.job.state if console.document else "unknown"
            is_late = time.monotonic() - began > self._others_awaited_s(outcome, state)
            if is_late or state in ("finished", "failed"):
                return
            time.sleep(0.2)

    def _others_awaited_s(self, outcome: Outcome, state: str) -> float:
        if self._supervisor.is_cancelled():
            return _OTHER_RANKS_AWAITED_S
        if outcome.ended_to:
            return self._grace_s + _OTHER_NODES_AWAITED_S
        if self._alone:
            return 0.0 if state == "unknown" else _OTHER_NODES_AWAITED_S
        return _OTHER_RANKS_AWAITED_S if outcome.status or state == "unknown" else math.inf
