"""Puts what is known of one watched process into the form that the server reads."""

from stallwatch import _layout as layout
from stallwatch_agent.records.device import driving_slot, is_in_device_call, sync_start_ns
from stallwatch_agent.records.entries import FailureFact
from stallwatch_agent.sidecar.handles import age
from stallwatch_agent.sidecar.watched import Watched
from stallwatch_agent.wire.base import MAX_TEXT, clip
from stallwatch_agent.wire.report import Device, Failure, RankReport
from stallwatch_agent.wire.times import Saved

_OVERFLOWED = "a hook of the probe switched off at the job's recursion limit"


def report_on(
    rank: Watched, now: float, ledger: int | None, status: int | None, steady: bool = False
) -> RankReport:
    facts, record = rank.facts, rank.record
    place, launch = rank.place, rank.expected.launch if rank.expected else facts.launch
    nccl = rank.nccl.record.communicators() if rank.nccl and rank.is_silent(now) else ()
    until = now if rank.exited_at is None else rank.exited_at
    is_waiting = record.word(record.training_slot())
    still_waiting_s = until - rank.communicated_at if is_waiting else 0.0
    device = _device(rank, now)
    if device and rank.queue_head:
        still_waiting_s = max(still_waiting_s, device.sync_s)
    overflowed = [_OVERFLOWED] * bool(record.word(layout.HOOK_OVERFLOWED))
    saved, lines = facts.checkpoint, None
    if place[0] == 0:
        lines = rank.data.lines() | ({"checkpoint": clip(saved.where)} if saved else {})
    return RankReport(
        rank=place[0],
        world_size=place[1],
        pid=rank.handle.pid,
        started=rank.handle.started or 0,
        launch=clip(launch or f"process-{rank.handle.pid}" * rank.is_own_world),
        meeting=clip(facts.meeting),
        program=rank.program,
        framework=facts.framework and clip(facts.framework),
        launched_as=None if rank.expected or facts.launched_as == place else facts.launched_as,
        generation=facts.generation,
        elastic=facts.elastic,
        stage=rank.stage,
        age_s=round(rank.age_s(now), 2),
        progress=rank.progress(),
        quiet_s=round(rank.quiet_s(now), 2),
        silent_s=round(now - rank.communicated_at, 2),
        steps=rank.steps,
        step_source=rank.step_source,
        step_s=_rounded(rank.pace.usual_s),
        current_step_s=_rounded(rank.pace.current_s),
        slowdown=round(rank.slowdown(), 1),
        operations=rank.operations,
        waited_s=round(record.waited_ns() / 1e9 + max(still_waiting_s, 0), 3),
        waited_share=rank.wait_share.value,
        background_waited_s=round(record.background_waited_ns() / 1e9, 3),
        waiting=rank.is_waiting() or any(each.pending for each in nccl),
        phase=record.phase(),
        times=rank.timesheet.report(lines),
        checkpoint=_saved(rank),
        tracking_url=clip(facts.tracking_url, MAX_TEXT),
        stopped=rank.stopped_at is not None and rank.exited_at is None,
        stopped_s=0.0 if rank.stopped_at is None else round(now - rank.stopped_at, 2),
        failure=_failure(facts.failure),
        thread_failure=_failure(facts.thread_failure),
        asked_status=facts.asked_status,
        outliving=tuple(map(clip, facts.outliving[:8])),
        exit_site=None if facts.exit_site is None else record.sites.get(facts.exit_site),
        status=status,
        exited_s=0.0 if rank.exited_at is None else max(now - rank.exited_at, 0),
        blind=tuple(clip(text, MAX_TEXT) for text in (*facts.blind[:15], *overflowed)),
        unobserved=rank.is_unobserved(),
        notes=tuple(clip(text, MAX_TEXT) for text in facts.notes[:16]),
        ledger=ledger,
        steady=steady,
        device=device,
        nccl=nccl,
        data=rank.data.report(),
        process=rank.process,
        pause=rank.pauses.report(rank.process),
    )


def _device(rank: Watched, now: float) -> Device | None:
    record, until = rank.record, now if rank.exited_at is None else rank.exited_at
    if not rank.is_on_device:
        return None
    slot = driving_slot(record, record.living_slots(rank.handle.has_thread))
    silent_s, began_ns = max(until - rank.communicated_at, 0), sync_start_ns(record, slot)
    sync_s = min(age(began_ns), silent_s) if began_ns else 0.0
    has_queue = record.word(layout.QUEUE_LENGTH)
    return Device(
        sync_s=round(silent_s if is_in_device_call(record, slot) else sync_s, 2),
        pending_s=round(max(until - rank.head_seen_at, 0), 2) if rank.queue_head else 0.0,
        times_waits=not has_queue or 2 * record.count(layout.SYNCS) > rank.steps,
        is_gpu=record.word(layout.ON_DEVICE) == layout.GPU,
        closing_failure=_failure(rank.facts.closing_failure),
    )


def _saved(rank: Watched) -> Saved | None:
    if (saved := rank.facts.checkpoint) is None:
        return None
    path, age_s = clip(saved.path, MAX_TEXT), round(age(saved.at_ns), 1)
    return Saved(path=path, step=rank.saved_at_step[1], age_s=age_s)


def _rounded(seconds: float | None) -> float | None:
    return None if seconds is None else float(f"{seconds:.3g}")


def _failure(failure: FailureFact | None) -> Failure | None:
    if failure is None:
        return None
    return Failure(
        type=clip(failure.type),
        message=clip(failure.message, MAX_TEXT),
        where=failure.where and clip(failure.where, MAX_TEXT),
        origin=failure.origin and clip(failure.origin),
        age_s=age(failure.at_ns),
        in_collective=failure.in_collective,
    )
