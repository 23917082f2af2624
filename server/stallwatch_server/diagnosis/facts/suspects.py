"""What a rank that holds the job up is doing, as seen from outside its process."""

from dataclasses import dataclass
from functools import cached_property

from stallwatch_agent.wire.process import Member, Process, ThreadState
from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.phases import Phase, recognise_phase
from stallwatch_server.diagnosis.facts.progress import Progress
from stallwatch_server.diagnosis.facts.stacks import all_calls, library_calls, main_thread
from stallwatch_server.diagnosis.facts.wait_chain import ChainLink, follow, start_of, workers
from stallwatch_server.diagnosis.policy.durations import SEEN_AFTER_S, TEARDOWN_S

_RETRYING_CORES = 0.25
_RETRYING_BYTES_PER_S = 64 * 1024


@dataclass(frozen=True)
class Suspect:
    report: RankReport
    process: Process
    quiet_s: float
    idle_s: float
    """Since it or a relative last worked, or completed something."""
    is_busy: bool
    """It computes or moves data."""
    progress: Progress

    @classmethod
    def of(cls, report: RankReport, process: Process, lag_s: float, rest_s: float) -> "Suspect":
        """``lag_s`` is the report's age. Work that rests for under ``rest_s`` is still work."""
        worked_s = process.worked_s
        if report.stage == "finalizing" and worked_s is not None:
            # None of the user's code can run any more, so a core that stays busy is only polling.
            worked_s = min(worked_s, TEARDOWN_S)
        if report.stage in ("script_ended", "finalizing") and process.wrote_s is not None:
            worked_s = max(worked_s or 0.0, process.wrote_s)
        progress = Progress.of(report, process, rest_s)
        retries = [each.first_s for each in progress.circles if each.kind == "retry"]
        if retries and worked_s is not None and _is_light(process):
            worked_s = min(worked_s, *retries)  # Since then, its work has been to try again.
        quiet_s = report.quiet_s + lag_s
        idle_s = max(0.0, quiet_s - max(worked_s or 0.0, progress.last_s or 0.0))
        if process.observed_s is not None:
            # As after a sidecar's restart, what came before was not seen and may have been work.
            idle_s = min(idle_s, process.observed_s + SEEN_AFTER_S + quiet_s - process.seen_s)
        is_busy = worked_s is not None and process.seen_s - worked_s < rest_s
        return cls(report, process, quiet_s, idle_s, is_busy, progress)

    @property
    def working(self) -> bool:
        return self.is_busy or bool(self.progress.advances)

    @property
    def script_ended(self) -> bool:
        return self.report.stage in ("script_ended", "finalizing")

    @property
    def is_on_a_lock(self) -> bool:
        return self.main.blocker is not None and self.main.blocker.kind == "lock"

    @cached_property
    def main(self) -> ThreadState:
        return main_thread(self.process)

    @cached_property
    def chain(self) -> list[ChainLink]:
        """Its main thread, and the threads and processes that this waits for in turn."""
        return follow(self.process, start_of(self.process))

    @cached_property
    def phase(self) -> Phase | None:
        return recognise_phase(self.report, self.process, self.working, self.waits_for_data)

    @cached_property
    def waits_for_data(self) -> bool:
        process = self.process
        if self.main.stack:
            return profiles.shows("takes_data", library_calls(self.main))
        # With no stack to read, forked copies of the rank that it listens to are its workers.
        return (
            process.python
            and start_of(process).awaits in ("pipe_read", "poll")
            and any(each.command == process.command for each in workers(process))
        )

    @property
    def awaits_other_ranks(self) -> bool:
        """It seems to be in ``MPI_Finalize``, which returns when every rank has got there."""
        main = self.main
        if self.report.stage != "finalizing" or self.report.world_size == 1 or main.stack:
            return False
        if main.library:
            return profiles.shows("finalizes", main.library)
        # MPI polls, or reads from its launcher.
        return bool(main.wakes) or not main.blocker or main.blocker.kind not in ("sleep", "lock")


def _is_light(process: Process) -> bool:
    moved = process.read + process.written + process.transferred
    return process.cpu < _RETRYING_CORES and moved < _RETRYING_BYTES_PER_S


def is_starved_across_steps(report: RankReport) -> bool:
    return report.process is not None and report.process.starved_s >= report.process.seen_s + 1


def at_prompt(member: Member) -> bool:
    """Tell whether it is a shell, or an interpreter or a notebook between two commands."""
    main = main_thread(member)
    if member.console and not (member.python and main.stack):
        return True
    calls = all_calls(main)
    console = profiles.pattern("console").search(calls)
    # Innermost first: a console that a running cell has opened is a prompt again.
    return console is not None and not profiles.shows("cell", calls[: console.end() + 64])
