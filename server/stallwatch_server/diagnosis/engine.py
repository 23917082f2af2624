"""Shows the facts to the rules, and their answers to the policy."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, cast

from stallwatch_server.diagnosis.blame import blame
from stallwatch_server.diagnosis.dead_threads import with_dead_threads
from stallwatch_server.diagnosis.facts.blocking import (
    BlockingRanks,
    Holdup,
    find_blocking,
    find_stopped,
)
from stallwatch_server.diagnosis.facts.divergence import find_deadlock
from stallwatch_server.diagnosis.facts.failure import find_failure
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.joining import find_joining
from stallwatch_server.diagnosis.facts.nccl import find_in_nccl
from stallwatch_server.diagnosis.facts.nodes import find_lost_contact, is_out_of_contact
from stallwatch_server.diagnosis.facts.ras import with_ras
from stallwatch_server.diagnosis.hypothesis import Hypothesis, Situation, Stall
from stallwatch_server.diagnosis.kinds import kinds
from stallwatch_server.diagnosis.model import (
    Abstention,
    Diagnosis,
    Finding,
    Job,
    Options,
    Quiet,
    State,
)
from stallwatch_server.diagnosis.policy.choice import precedence, without_echoes
from stallwatch_server.diagnosis.policy.judgement import hold_back_unobserved, judge

_STRONGEST_EVIDENCE_FIRST = (
    *(find_failure, find_deadlock, find_stopped),
    *(find_joining, find_in_nccl, find_blocking),
)


@dataclass
class Audit:
    """What the rules have found, with the reasons and errors of those that found nothing."""

    findings: list[Finding] = field(default_factory=list)
    abstentions: dict[str, str] = field(default_factory=dict)
    errors: dict[str, Exception] = field(default_factory=dict)


Auditor = Callable[[Job, float, Options], Audit]


@cache
def _rules_for(fact: object) -> list[tuple[str, Callable[..., Any]]]:
    found = [
        ((not is_decisive, precedence(kind)), kind, function)
        for kind, rule in kinds().items()
        for explained, is_decisive, function in rule.functions
        if explained is fact
    ]
    return [(kind, function) for _, kind, function in sorted(found, key=lambda each: each[0])]


class Evaluation:
    """One pass over one job. A rule or a fact that raises costs only itself."""

    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.record = Audit()

    def _guarded(self, name: str, function: Callable[..., Any], *arguments: object) -> list[Any]:
        try:
            result = function(*arguments)
            answers = list(result) if isinstance(result, Iterator) else [result]
        except Exception as error:
            self.record.errors[name] = error
            return []
        for answer in answers:
            if isinstance(answer, Abstention):
                self.record.abstentions.setdefault(name, answer.reason)
        return [answer for answer in answers if not isinstance(answer, Abstention)]

    def ask(self, fact: object) -> Iterator[Any]:
        """Yield the rules' explanations of a fact, the most specific first."""
        for kind, function in _rules_for(cast(object, type(fact))):
            for answer in self._guarded(kind, function, fact, self.facts):
                is_amended = isinstance(fact, Stall) and answer.kind
                yield answer if is_amended else replace(answer, kind=kind)

    def judge(self, found: Hypothesis, situation: Situation) -> tuple[Finding | None, Quiet | None]:
        facts = self.facts
        found = replace(found, fault_in=found.fault_in or kinds()[found.kind].fault_in)
        deadline = facts.deadline if situation.waiting else None
        return judge(found, situation, facts.thresholds, facts.options, deadline)

    def explain(self, situation: Situation) -> Hypothesis | Quiet | None:
        if not isinstance(situation, BlockingRanks):
            return next(self.ask(situation), None)
        blamed = self._guarded("blame", blame, situation, self.facts, self.ask)
        found: Hypothesis | Quiet | None = next(iter(blamed), None)
        if isinstance(found, Hypothesis):
            found = next(self.ask(Holdup(situation, found)), found)
        return found

    def with_all_evidence(self, found: Hypothesis, situation: Situation) -> Hypothesis:
        job = self.facts.job
        stall = Stall(situation, found := with_dead_threads(found, job))
        found = found if stall.is_the_jobs_doing else next(self.ask(stall), found)
        return next(iter(self._guarded("ras", with_ras, found, situation, job)), found)

    def apart_from_a_stall(self, fact: object) -> list[Finding]:
        judged = (self.judge(found, Situation())[0] for found in self.ask(fact))
        return list(filter(None, judged))

    def first_of(self, *finders: Callable[[Facts], object]) -> tuple[Finding | None, Quiet | None]:
        """Judge the first situation that is found and explained, so one stall is one incident."""
        for find in finders:
            for seen in self._guarded(find.__name__.removeprefix("find_"), find, self.facts):
                found = seen if isinstance(seen, Quiet) else self.explain(seen)
                if isinstance(found, Quiet):
                    return None, found
                if found:
                    return self.judge(self.with_all_evidence(found, seen), seen)
        return None, None


def audit(job: Job, now: float, options: Options) -> Audit:
    """Run the rules for a job that still advances. They cost the most, and change slowly."""
    run = Evaluation(Facts(job, now, options))
    run.record.findings += run.apart_from_a_stall(run.facts.peers)
    return run.record


def explain(situation: Situation, job: Job) -> Finding:
    """Judge what a source shows of a job that was not watched, such as its log."""
    run = Evaluation(Facts(job, 0.0, Options(is_one_look=True)))
    finding, _ = run.first_of(lambda _: situation)
    if finding is None:
        raise ExceptionGroup("no rule explains this", list(run.record.errors.values()))
    return finding


def diagnose(job: Job, now: float, options: Options, audit: Auditor = audit) -> Diagnosis:
    """Diagnose a job. A busy server passes an ``audit`` that may repeat its earlier answer."""
    run = Evaluation(Facts(job, now, options))
    lifecycle = run.facts.lifecycle
    if lifecycle.is_ended_by_stallwatch:
        if len(job.nodes) > 1 and not lifecycle.is_over and not lifecycle.is_unheard:
            return Diagnosis("stalled", conclusive=False)  # Until every node has obeyed.
        return Diagnosis("failed" if lifecycle.status != 0 else "finished", conclusive=False)
    if is_out_of_contact(run.facts):
        lost, quiet = run.first_of(find_lost_contact)
        errors = tuple(run.record.errors.items())
        return Diagnosis("unknown", (lost,) if lost else (), False, quiet, errors=errors)
    if not lifecycle.is_over and job.is_paused:
        quiet = Quiet("Every rank is suspended. A paused job does not page.")
        return Diagnosis("paused", conclusive=False, quiet=quiet)

    stall, quiet = run.first_of(*_STRONGEST_EVIDENCE_FIRST) if job.ranks else (None, None)
    if stall:
        held = hold_back_unobserved(job, stall, options)
        quiet = quiet if held.summary == stall.summary else Quiet(held.summary)
        stall = replace(held, fingerprint=_fingerprint(job))
    if quiet and quiet.pages_in_s is not None:
        report_age_s = now - max(node.seen_at for node in job.nodes)
        quiet = replace(quiet, pages_in_s=max(quiet.pages_in_s - report_age_s, 0.0))
    reasons = run.record.abstentions
    reasons.pop(stall.kind if stall else "", None)
    audited = audit(job, now, options) if lifecycle.cancelled_at is None else Audit()
    others = [*run.apart_from_a_stall(run.facts.hardware), *audited.findings]
    return Diagnosis(
        _state(run.facts, stall),
        (*filter(None, [stall]), *without_echoes(others, stall)),
        # A rule that raised may have been the one to find a stall, which is then not over.
        conclusive=bool(stall) or not run.record.errors,
        quiet=None if lifecycle.is_over else quiet,
        abstentions=tuple(Abstention(reason, rule) for rule, reason in reasons.items()),
        errors=tuple((audited.errors | run.record.errors).items()),
    )


def _fingerprint(job: Job) -> str:
    """Say how far the job got, which a second server would see too."""
    reports = [rank.report for rank in job.ranks.values()]
    return f"{max(r.operations for r in reports)} {max(r.steps for r in reports)}"


def _state(facts: Facts, stall: Finding | None) -> State:
    job, lifecycle = facts.job, facts.lifecycle
    if lifecycle.is_over:
        return "failed" if stall else lifecycle.final_state(job)
    if stall and (stall.severity == "page" or stall.kind != "slow_phase"):
        return "stalled"
    reports = (rank.report for rank in job.ranks.values())
    has_begun = any(r.progress or r.stage not in ("starting", "joining") for r in reports)
    return "running" if has_begun else "starting"
