"""One run of the command, and the record through which the sidecar hears of it."""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from stallwatch import _launch, _node
from stallwatch import _layout as layout
from stallwatch._record import Record
from stallwatch_agent import mount
from stallwatch_agent.sidecar.settings import read_settings
from stallwatch_cli.running import launchers, requeue
from stallwatch_cli.running.child import Supervisor
from stallwatch_cli.running.progress import StepCounter, Tap

_REVIVE_EVERY_S = 2.0


@dataclass(frozen=True)
class Outcome:
    status: int
    ended_to: str
    """The action for which stallwatch ended it, or ``""``."""
    was_cancelled: bool


class Audience(Protocol):
    """Whoever follows the job on its server, and speaks to the user."""

    def started(self) -> None: ...

    def tell(self, topic: str, text: str) -> None: ...

    def look_closely(self) -> None: ...

    def save_evidence(self) -> None: ...

    def await_pages(self) -> None: ...

    def patience_s(self) -> float:
        """For the last report to be delivered."""


class Attempt:
    def __init__(
        self, environment: Mapping[str, str], is_whole_job: bool, audience: Audience
    ) -> None:
        """Raises ``OSError`` where there is no shared memory to be had."""
        self._environment = environment
        self._audience = audience
        self._folder = _node.folder_for(environment)
        self._nudged_ns = 0
        self._revive_at = 0.0
        launched_as = None if is_whole_job else _launch.identify(environment)
        self._leads = launched_as is None or launched_as[0] == 0
        self._command: dict[str, object] = {"whole_job": is_whole_job}
        self._record = Record()
        self._record.facts.update(
            _node.own_identity(),
            launched_as=launched_as,
            launch=_launch.launch_key(environment) if launched_as else "",
            command=self._command,
        )
        os.close(_node.open_folder(self._folder))
        try:
            self._record.publish(self._folder)
            _node.ensure_sidecar(environment)
        except OSError:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise

    def _state(self, **facts: object) -> None:
        self._command.update(facts)
        self._record.state(command=self._command)

    def _ordered(self) -> str:
        return layout.END_ACTIONS[self._record.words[layout.END_ORDER] % len(layout.END_ACTIONS)]

    def run(
        self, supervisor: Supervisor, command: Sequence[str], progress: re.Pattern[str] | None
    ) -> Outcome:
        tap = Tap(StepCounter(progress, self._count_output)) if progress else None
        try:
            child = supervisor.start(
                self._with_mount(command), self._environment, tap.outputs if tap else (None, None)
            )
        except OSError:
            self._withdraw()
            raise
        is_remote = launchers.is_remote(command)
        self._state(pid=child.pid, counts_output=tap is not None, is_remote=is_remote)
        if tap:
            tap.start()
        self._audience.started()
        status = supervisor.wait(child, self._on_cancel, self._on_tick)
        if tap:
            tap.drain()
        if self._prepare_ending():
            status = self._record.words[layout.END_STATUS]
        patience_s = self._audience.patience_s()
        self._state(status=status, patience_s=patience_s)
        # What the command left behind may take the whole grace period to go.
        grace_s = read_settings(self._environment).grace_s if self._ordered() else 0.0
        self._await_sidecar(
            supervisor, grace_s + (patience_s + 3 if self._command["whole_job"] else 0.5)
        )
        if ordered := self._prepare_ending():
            status = self._record.words[layout.END_STATUS]
        return Outcome(status, ordered, "cancelled_ns" in self._command)

    def _with_mount(self, command: Sequence[str]) -> Sequence[str]:
        if not mount.is_asked_for(command):
            return command
        folder = mount.beside(self._record.path or "")
        try:
            mount.furnish(folder, {"STALLWATCH_JOB_ID": self._environment["STALLWATCH_JOB_ID"]})
        except OSError as error:
            self._audience.tell(
                "mount", f"no room for the probe ({error}), so the container runs unwatched"
            )
            return mount.fill_in(command)
        return mount.fill_in(command, folder)

    def _count_output(self, steps: int) -> None:
        self._record.words[layout.OUTPUT_STEPS] = steps

    def _on_cancel(self) -> None:
        if not self._ordered():
            self._state(cancelled_ns=time.monotonic_ns())

    def _on_tick(self) -> None:
        self._prepare_ending()
        if time.monotonic() > self._revive_at:
            self._revive_at = time.monotonic() + _REVIVE_EVERY_S
            self._revive_sidecar()
        if self._was_nudged():
            self._audience.look_closely()

    def _was_nudged(self) -> bool:
        """The sidecar touches the record for as long as it cannot tell that all is well."""
        try:
            before, self._nudged_ns = self._nudged_ns, os.stat(self._record.path or "").st_mtime_ns
        except OSError:
            return True
        return before != self._nudged_ns

    def _revive_sidecar(self) -> None:
        # A sidecar brings back a deleted folder itself, and would then have a twin.
        with contextlib.suppress(OSError):
            if self._is_published() and _node.ensure_sidecar(self._environment):
                self._audience.tell("sidecar", "the sidecar died and was started again")

    def _is_published(self) -> bool:
        return os.path.exists(self._record.path or "")

    def _prepare_ending(self) -> str:
        """Do once what must come before the signals, and return the order, if there is one."""
        ordered = self._ordered()
        if ordered and not self._record.words[layout.END_AGREED]:
            self._audience.save_evidence()
            if ordered == "requeue" and self._leads:
                self._audience.await_pages()  # SLURM is about to end whoever sends them.
            self._record.words[layout.END_AGREED] = 1
            if ordered == "requeue" and self._leads:
                self._requeue()
        return ordered

    def _requeue(self) -> None:
        self._audience.tell(
            "requeue", f"requeueing job {requeue.job_to_requeue(self._environment)}"
        )
        if problem := requeue.requeue(self._environment):
            self._audience.tell(
                "not requeued", f"scontrol failed, so the job is only ended: {problem}"
            )

    def _await_sidecar(self, supervisor: Supervisor, patience_s: float) -> None:
        """It removes the folder once its last report is delivered."""
        self._revive_sidecar()
        deadline = time.monotonic() + patience_s
        while os.path.exists(self._folder) and time.monotonic() < deadline:
            if supervisor.is_cancelled():
                deadline = min(deadline, time.monotonic() + 2)
            time.sleep(0.02)

    def _withdraw(self) -> None:
        shutil.rmtree(mount.beside(self._record.path or ""), ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(self._record.path or "")
            os.rmdir(self._folder)
