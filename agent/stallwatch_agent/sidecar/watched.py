"""One process under watch: what its record says, and for how long it has said so."""

from typing import NamedTuple

from stallwatch import _layout as layout
from stallwatch_agent.nccl.member import NcclMember
from stallwatch_agent.process import procfs
from stallwatch_agent.process.activity import Activity, activity, made_output
from stallwatch_agent.process.program import name_program
from stallwatch_agent.process.starvation import StarvationHint
from stallwatch_agent.records.data import MeterTracker
from stallwatch_agent.records.entries import RankFacts
from stallwatch_agent.records.ledger import read_ledger
from stallwatch_agent.records.reader import RecordReader
from stallwatch_agent.sidecar.handles import Handle
from stallwatch_agent.sidecar.pace import CRAWL_FACTOR, Pace, WaitShare
from stallwatch_agent.sidecar.pauses import Pauses
from stallwatch_agent.sidecar.timesheet import Reading, Timesheet
from stallwatch_agent.wire.ledger import Ledger
from stallwatch_agent.wire.process import Process
from stallwatch_agent.wire.report import Stage, StepSource
from stallwatch_agent.wire.times import RANKS_TIMED

SILENT_AFTER_S = 0.7
_UNUSUAL_BOUNDS_S = (0.7, 5.0)
_OUTPUT_CHECKED_EVERY_S = 0.5
_FIRST_STEPS = 16
_ENDED = ("script_ended", "finalizing", "exited")


class ExpectedRank(NamedTuple):
    """What a process will join as, going by the ranks that were started with it."""

    place: tuple[int, int]
    launch: str


class Watched:
    """All times are on the sidecar's clock, which stands still while the sidecar does."""

    def __init__(self, record: RecordReader, handle: Handle, now: float) -> None:
        self.record = record
        self.handle = handle
        record.sites.files.pid = handle.pid
        self.ancestors = handle.ancestors()
        self.is_helper = False
        """It is a rank's ancestor or descendant, so its launcher's variables are not its own."""
        self.is_own_world = False
        """It makes steps without a framework, beside others of the job's processes."""
        self.program = name_program(handle.pid)
        self.expected: ExpectedRank | None = None
        self.exited_at: float | None = None if handle.started is not None else now
        self.stopped_at: float | None = None
        self.output_steps: int | None = None
        self.process: Process | None = None
        self.data = MeterTracker(record)
        self.pace = Pace()
        self.wait_share = WaitShare()
        self.timesheet = Timesheet()
        self.saved_at_step: tuple[int, int] = 0, 0
        """When its last checkpoint was completed, and after how many steps."""
        self.steps = 0
        self.step_source: StepSource | None = None
        self._born_at = self._read_at = now - handle.age_s()
        self._under_way_at: float | None = None
        self._snapshot = b""
        self.operations = self._outputs = 0
        self._activity_mark: object = None
        self._communication_mark: object = None
        self._changed_at = self.communicated_at = self._output_checked_at = now
        self.pauses = Pauses(record)
        self._output = Activity()
        self._output_pace = Pace()
        self._runner_wrote = 0
        self._hint = StarvationHint(handle.pid)
        self._last_ledger: Ledger | None = None
        self._gaps: object = None
        self._gap_opened_at = self._stepped_at = self.head_seen_at = now
        self.queue_head = 0
        self.nccl: NcclMember | None = None
        self._nccl_activity = 0

    @property
    def facts(self) -> RankFacts:
        return self.nccl.complete(self.record.facts) if self.nccl else self.record.facts

    @property
    def place(self) -> tuple[int, int]:
        facts = self.facts
        own = facts.joined_as or facts.launched_as or (0, 1)
        return self.expected.place if self.expected else own

    @property
    def stage(self) -> Stage:
        if self.exited_at is not None:
            return "exited"
        if self.facts.stage == "starting" and self.steps:
            return "running"
        return self.facts.stage

    @property
    def is_on_device(self) -> bool:
        return bool(self.record.word(layout.ON_DEVICE))

    def is_in_world_of(self, other: "Watched") -> bool:
        own, theirs = self.facts, other.facts
        is_alike = (own.launch, own.meeting) == (theirs.launch, theirs.meeting)
        return is_alike and not self.is_own_world and not other.is_own_world

    def has_ended(self) -> bool:
        return self.stage in _ENDED

    def is_unobserved(self) -> bool:
        """Whether part of it is unwatched, and no counter has shown since that it still counts."""
        if self.facts.blind or self.record.is_off("communication"):
            return self._stepped_at <= self._gap_opened_at
        return self.record.is_off("steps") and self._changed_at <= self._gap_opened_at

    def is_waiting(self) -> bool:
        record = self.record
        is_waiting = any(map(record.word, record.slots())) or self.queue_head > 0
        return is_waiting and not record.is_off("communication")

    def age_s(self, now: float) -> float:
        return now - self._born_at

    def quiet_s(self, now: float) -> float:
        return now - self._changed_at

    def is_silent(self, now: float) -> bool:
        return bool(self.facts.framework) and now >= self.silent_at

    @property
    def silent_at(self) -> float:
        """When it is silent, unless it communicates before."""
        return self.communicated_at + SILENT_AFTER_S

    def is_unusually_quiet(self, now: float) -> bool:
        shortest, longest = _UNUSUAL_BOUNDS_S
        quiet_s = now - self._changed_at
        return quiet_s >= shortest and quiet_s >= min(2 * (self.pace.usual_s or 0), longest)

    def under_way_s(self, now: float) -> float:
        """The time since its first steps, which tell most about its data; 0 until then."""
        return 0.0 if self._under_way_at is None else now - self._under_way_at

    def is_worth_observing(self, now: float) -> bool:
        if self.is_unusually_quiet(now) or self.pace.is_crawling():
            return True
        is_starved = self.process is not None and self.process.starved_s > 0
        return self.slowdown() > CRAWL_FACTOR and (
            is_starved or self._hint.holds(now, self.training_thread())
        )

    def training_thread(self) -> int:
        """The thread that makes the steps or, where none are counted, that alone communicates."""
        record = self.record
        used = [
            slot
            for slot in record.slots()
            if record.word(slot) or record.word(slot + layout.SLOT_WAITED_NS)
        ]
        thread = record.training_thread()
        if len(used) == 1 and not record.word(layout.TRAINING_SLOT):
            thread = record.count(used[0] + layout.SLOT_THREAD)
        return (self.handle.find_thread(thread) if thread else None) or self.handle.pid

    def progress(self) -> int:
        return self.operations + self.steps + self.data.batches() + self._outputs

    def slowdown(self) -> float:
        return (self.pace if self.steps else self._output_pace).slowdown()

    def update(self, now: float) -> None:
        """Read its record, and look at the process if that is still. Raises ``DamagedRecord``."""
        if self.stopped_at is not None and self.exited_at is None:
            self._look_from_outside(now)  # Once resumed, it may never be quiet again.
        self.record.refresh()
        activity = self.nccl.refresh() if self.nccl else 0
        has_changed = self.record.snapshot is not self._snapshot or activity != self._nccl_activity
        if has_changed or self.output_steps is not None:
            self._snapshot, self._nccl_activity = self.record.snapshot, activity
            self._take_in(now)
        self._read_at = now
        if self.exited_at is None and self.facts.stage == "exited":
            self.exited_at = now  # A scheduler keeps its workers.
        if self.exited_at is None and (self.quiet_s(now) > 0 or self.handle.descriptor is None):
            self._look_from_outside(now)

    def _take_in(self, now: float) -> None:
        record = self.record
        self.data.update(now)
        self.operations = record.operations() + (self.nccl.operations() if self.nccl else 0)
        before = self.steps
        self.steps, self.step_source = self._count_steps()
        if self.steps != before:
            self.wait_share.note_step(now, record.waited_ns())
        if self.steps != before and self.step_source != "site":
            self._stepped_at = now
        gaps = self.facts.blind, self.facts.off, record.word(layout.HOOK_OVERFLOWED)
        if gaps != self._gaps:
            self._gaps, self._gap_opened_at = gaps, now
        if self.place[0] < RANKS_TIMED:
            self.timesheet.update(self._reading(now), self.pace.current_s or self.pace.early_s)
        if (saved := self.facts.checkpoint) and saved.at_ns != self.saved_at_step[0]:
            self.saved_at_step = saved.at_ns, saved.step or self.steps
        self.pace.update(self.steps, now, now - self._read_at)
        if self._under_way_at is None and self.steps >= _FIRST_STEPS:
            self._under_way_at = now

        slots = self._snapshot[layout.SLOTS * layout.WORD : layout.SYNC_STARTS * layout.WORD]
        revision = record.word(layout.REVISION)
        stage = self.facts.stage, self.facts.generation
        communication = (self.operations, slots, revision, stage, self._nccl_activity)
        if communication != self._communication_mark:
            self._communication_mark, self.communicated_at = communication, now
        if (head := record.count(layout.QUEUE_HEAD)) != self.queue_head:
            if head and self.queue_head:  # Its device works through what was queued.
                self.communicated_at = now
            self.queue_head, self.head_seen_at = head, now
        mark = (communication, self.data.advances(), self.steps, record.phase())
        if mark != self._activity_mark:
            self._activity_mark = mark
            self._advance(now)

    def _reading(self, now: float) -> Reading:
        input_s, evaluation_s = self.data.loader_seconds()
        waited_s = self.record.waited_ns() / 1e9
        saving_s = max(self.record.word(layout.SAVING_NS), 0) / 1e9
        return Reading(self.age_s(now), self.steps, input_s, waited_s, evaluation_s, saving_s)

    def _count_steps(self) -> tuple[int, StepSource | None]:
        record = self.record
        if steps := record.count(layout.EXPLICIT_STEPS):
            return steps, "step"
        if self.output_steps:
            return self.output_steps, "output"
        if steps := record.count(layout.OPTIMIZER_STEPS):
            return steps, "optimizer"
        if steps := self.data.batches():
            return steps, "loader"
        steps = self.data.site_steps()
        return steps, "site" if steps else None

    def _advance(self, now: float) -> None:
        self.pauses.end()
        self._changed_at = now

    def _look_from_outside(self, now: float) -> None:
        state = self.handle.state()
        if state == "X":
            if self.handle.descriptor is None:  # Otherwise it is noted in its turn.
                self.exited_at = now
        elif state == "T":
            self.stopped_at = now if self.stopped_at is None else self.stopped_at
        elif self.stopped_at is not None:
            self.resume(now)

    def take_observation(self, process: Process | None, now: float) -> None:
        self.process = process
        if self.quiet_s(now) >= SILENT_AFTER_S and self.stopped_at is None:
            is_early = self.steps <= 1 and (bool(self.facts.framework) or self.progress() <= 2)
            thread = self.handle.own_number(self.training_thread())
            self.pauses.follow(self.quiet_s(now), process, is_early, thread)
            if self.place[0] == 0 and (frames := self.pauses.frames_within_loop(process)):
                self.timesheet.note_place(frames, self.record.phase())

    def resume(self, now: float) -> None:
        """Start its clocks afresh: a suspension is no pause of the job's own."""
        self.stopped_at = None
        self.pauses.interrupt()
        self._changed_at = self.communicated_at = now
        self.pace.interrupt()

    def follow_output(self, now: float, runners: list[int]) -> None:
        """Count output as progress, where it shows no other. What ``run`` prints is left out."""
        shows_progress = self.steps or self.facts.framework or self.output_steps is not None
        if shows_progress or self.has_ended():
            return
        if now - self._output_checked_at >= _OUTPUT_CHECKED_EVERY_S:
            before, self._output = self._output, activity(self.handle.pid)
            self._output_checked_at = now
            wrote = sum(procfs.transferred(f"/proc/{pid}")[1] for pid in runners)
            is_shared, self._runner_wrote = wrote != self._runner_wrote, wrote
            if made_output(before, self._output, is_shared and self._outputs > 0):
                self._outputs += 1
                self._output_pace.update(self._output.output, now)
                self._advance(now)

    def ledger(self) -> Ledger:
        ledger = self._last_ledger or read_ledger(self.record, self.handle.has_thread)
        if self.exited_at is not None:  # It has no threads to ask about, so this one is final.
            self._last_ledger = ledger
        return ledger
