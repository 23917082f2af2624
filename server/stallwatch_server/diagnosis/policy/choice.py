"""Chooses among the explanations of one fact, and among findings that say the same."""

from collections.abc import Iterable
from dataclasses import replace

from stallwatch_server.diagnosis.hypothesis import Cause, Explained
from stallwatch_server.diagnosis.model import (
    GPU,
    Finding,
)
from stallwatch_server.diagnosis.policy.durations import ENDLESS_NAP_S

SPECIFIC_FIRST = (
    *("uneven_batches", "rank_failed", "collective_mismatch"),
    *("gil_contention", "resource_leak", "input_stall", "blocked", "exit_hang", "slow_phase"),
)
"""Of several rules that explain one fact, the first here wins. An unlisted one beats them all."""


def precedence(kind: str) -> int:
    return SPECIFIC_FIRST.index(kind) if kind in SPECIFIC_FIRST else -1


def choose_cause(
    causes: Iterable[Cause], is_in_long_phase: bool, is_starting: bool
) -> Cause | None:
    """Pick one rank's cause. One that could be honest work holds only once it is overdue."""
    later, is_excused = None, False
    for cause in causes:
        if cause.kind == "slow_phase":
            return replace(cause, overdue=later or cause.overdue)
        sleeps_for_good = is_starting and cause.nap_s >= ENDLESS_NAP_S
        is_excused |= is_in_long_phase and cause.may_pass and not sleeps_for_good
        if cause.outlook == "working":
            later = later or cause
        elif not is_excused:
            return cause
    return later


def most_suspect(explained: list[Explained]) -> list[Explained]:
    """Pick the ranks to blame. An idle one may be polling for what a working one makes."""

    def order(cause: Cause) -> tuple[int, int]:
        urgency = {"harmless": 0, "working": 2}.get(cause.outlook, 1 if cause.self_inflicted else 3)
        return urgency, precedence(cause.kind)

    best = min(order(cause) for _, cause in explained)
    return [each for each in explained if order(each[1]) == best]


def without_echoes(findings: list[Finding], stall: Finding | None) -> list[Finding]:
    """Keep the gravest finding of each topic, and drop those that another one explains."""
    by_topic: dict[str, Finding] = {}
    for finding in sorted(findings, key=lambda finding: finding.severity != "page"):
        by_topic.setdefault(finding.topic, finding)
    if "uneven_batches" in by_topic:
        by_topic.pop("step_drift", None)
    if not by_topic.keys().isdisjoint(("straggler", "imbalanced_shards", "crawl")):
        by_topic.pop("slowdown", None)
    if stall and stall.kind == "gpu_fault" and stall.fault_in == "machine":
        by_topic.pop(GPU, None)
    if stall and stall.kind == "gil_contention":
        by_topic.pop("crawl", None)
    return list(by_topic.values())
