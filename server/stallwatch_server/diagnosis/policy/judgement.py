"""Decides how certain a hypothesis is, and whether it pages yet."""

import math
from dataclasses import replace

from stallwatch_agent.wire.report import RankReport
from stallwatch_server.diagnosis.hypothesis import Hypothesis, Outlook, Situation
from stallwatch_server.diagnosis.model import (
    Certainty,
    Finding,
    Job,
    Options,
    Quiet,
)
from stallwatch_server.diagnosis.policy.durations import (
    COSTLY_FOR_S,
    LOOK_S,
    QUEUED_STALLS,
)
from stallwatch_server.diagnosis.policy.thresholds import Deadline, Thresholds
from stallwatch_server.text.words import format_duration, name_ranks

_SEEN_WITHOUT_COUNTERS = ("rank_failed", "rank_stopped", "node_lost", "exit_hang")


def judge(
    found: Hypothesis,
    situation: Situation,
    thresholds: Thresholds,
    options: Options,
    deadline: Deadline | None = None,
) -> tuple[Finding | None, Quiet | None]:
    """Return the finding, unless it is too early for one, and why it does not page, if so."""
    proof = None if options.is_one_look else situation.proof
    is_fatal = proof and situation.outlook != "harmless"
    given: list[Outlook | None] = [found.outlook, "fatal" if is_fatal else situation.outlook]
    given = given[:1] if found.overrules else given
    outlooks: list[Outlook] = [each for each in given if each] or ["waiting"]
    outlook = max(outlooks, key=thresholds.page_after)
    due_s = max(thresholds.page_after(outlook), found.grace_s, situation.grace_s)
    if found.cost is not None:
        due_s = max(due_s, COSTLY_FOR_S if found.cost > options.straggler_cost else math.inf)
    age_s = situation.stalled_s if situation.lasted_s is None else situation.lasted_s
    lasted_s = age_s if found.lasted_s is None else found.lasted_s
    left_s = due_s - (lasted_s or 0.0)
    quiet = _why_no_page(found, outlook, due_s, left_s) if left_s > 0 else None
    is_warning = False
    if deadline and deadline.has_passed and not proof and due_s < math.inf:
        found, quiet = _before_the_deadline(found, deadline)
    elif quiet and deadline and deadline.pages_in_s < left_s < math.inf:
        found, quiet = _before_the_deadline(found, deadline)
        is_warning = quiet is None
    if quiet and age_s is not None and age_s < thresholds.notice_s and not proof:
        return None, replace(quiet, waits_for=f"{found.summary} {quiet.waits_for}")
    certainty: Certainty = "predicted" if found.is_forecast else "proven" if proof else "likely"
    finding = Finding(
        kind=found.kind,
        severity="notice" if quiet else "page",
        certainty=certainty,
        cause_certainty=("likely" if found.cause_is_guess else "shown") if proof else None,
        ranks=found.ranks,
        waiting=tuple(sorted({*situation.waiting, *found.waiting}.difference(found.ranks))),
        summary=found.summary,
        advice=found.advice,
        evidence=(*found.evidence, *situation.evidence),
        topic=found.topic,
        fingerprint=found.fingerprint,
        stalled_s=situation.stalled_s,
        lasted_s=lasted_s,
        fault_in=found.fault_in or "unknown",
        is_hopeless=found.fault_in == "machine" and outlook == "fatal" and found.overrules,
        is_warning=is_warning,
        may_be_queued=outlook == "queued",
    )
    return finding, quiet


def _before_the_deadline(found: Hypothesis, deadline: Deadline) -> tuple[Hypothesis, Quiet | None]:
    timeout = f"the framework's timeout of {format_duration(deadline.timeout_s)}"
    if deadline.pages_in_s > 0:
        why = f"No deadlock is proven, so it pages when the wait comes close to {timeout}."
        return found, Quiet(why, deadline.pages_in_s)
    advice = deadline.advice + ("" if found.kind == "slow_phase" else f" If not, {found.advice}")
    end = f"is close to {timeout}, which will end"
    end = f"reached {timeout}, which ended" if deadline.has_passed else end
    return replace(found, summary=f"{found.summary} The wait {end} the job.", advice=advice), None


def _why_no_page(found: Hypothesis, outlook: Outlook, due_s: float, left_s: float) -> Quiet:
    awaited = f"The job waits for {name_ranks(found.ranks) if found.ranks else 'its collectives'}."
    if due_s == math.inf:
        return Quiet(f"{awaited} This is no reason to page, however long it lasts.")
    why, option = "No deadlock is proven", "--stall-after"
    if outlook == "working":
        why, option = "This may be healthy work", "--busy-after"
    elif outlook == "queued":
        why, option = "A GPU may have a long queue", f"{QUEUED_STALLS} times --stall-after"
    limit = f"{format_duration(due_s)} ({option}, or more where this job has been slow before)"
    return Quiet(f"{awaited} {why}, so it pages when the wait has lasted {limit}.", left_s)


def hold_back_unobserved(job: Job, stall: Finding, options: Options) -> Finding:
    """Keep counters that stand still only because nothing updates them from paging or acting."""
    if stall.certainty == "proven" or stall.kind in _SEEN_WITHOUT_COUNTERS:
        return stall
    reports = [job.ranks[n].report for n in stall.ranks or stall.waiting if n in job.ranks]
    unobserved = [report.rank for report in reports if _may_be_advancing(report, stall, options)]
    if not unobserved:
        still_s = [r.process.motionless_s for r in reports if r.unobserved and r.process]
        return replace(stall, lasted_s=min(still_s)) if still_s else stall
    reason = next(iter(job.ranks[unobserved[0]].report.blind), "a hook of the probe is off")
    return replace(
        stall,
        kind="slow_phase",
        severity="notice",
        fault_in="unknown",
        stalled_s=None,
        summary=f"The progress of {name_ranks(unobserved)} is not observed ({reason}), "
        "so the job may well be advancing.",
        advice="call stallwatch.step() in the loop, or pass --progress, to have stalls found.",
    )


def _may_be_advancing(report: RankReport, stall: Finding, options: Options) -> bool:
    """Tell whether it might move unseen. A thread that the kernel has not run at all does not."""
    if not report.unobserved or report.stage == "joining":
        return False
    process = report.process
    needed_s = options.stall_after if stall.severity == "page" else LOOK_S
    return process is None or process.working or process.motionless_s < needed_s
