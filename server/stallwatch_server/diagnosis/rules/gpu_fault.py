"""A rank's GPU is lost, has an error, or does not start or finish its work."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.device import host_waits
from stallwatch_server.diagnosis.facts.gpus import Hardware, Trouble, gpus_of, name_gpu
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.nccl import NotStarted
from stallwatch_server.diagnosis.facts.stacks import user_line
from stallwatch_server.diagnosis.facts.wait_chain import start_of
from stallwatch_server.diagnosis.hypothesis import Hypothesis, Stall
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import GPU, Evidence, Node, Rank, numbers_of
from stallwatch_server.diagnosis.policy.durations import FROZEN_S
from stallwatch_server.text.words import format_duration, name_hosts, name_ranks

RULE = Rule("trouble on a GPU", "machine", may_be_the_machine=True)

_LINES_LISTED = 4
_FIND_THE_KERNEL = (
    "this is usually a bug of the job's own, such as an index out of range. Run again with "
    "CUDA_LAUNCH_BLOCKING=1, or under compute-sanitizer, to see its line. If other jobs get it on "
    "this GPU too, tell the operators."
)


def _lines(troubles: list[Trouble]) -> tuple[Evidence, ...]:
    return tuple(
        Evidence(
            numbers_of(each.ranks),
            f"GPU {each.gpu.index} at {each.gpu.bus or each.gpu.uuid} {each.meaning.what}",
        )
        for each in troubles[:_LINES_LISTED]
    )


def _account(troubles: list[Trouble]) -> Hypothesis:
    first, hosts = troubles[0], sorted({each.node.host for each in troubles})
    others = len({each.gpu.uuid for each in troubles}) - 1
    summary = f"{name_gpu(first.gpu, first.node)} {first.meaning.what}."
    summary += f" It runs {name_ranks(numbers_of(first.ranks))}."
    return Hypothesis(
        ranks=numbers_of(rank for each in troubles for rank in each.ranks),
        summary=summary + (f" Other GPUs with errors: {others}." if others else ""),
        advice=f"an operator should drain {name_hosts(hosts)}, and {first.meaning.remedy}. "
        "Start the job again elsewhere.",
        evidence=_lines(troubles),
    )


@RULE.explains(Hardware)
def _is_damaged(hardware: Hardware, facts: Facts) -> Iterator[Hypothesis]:
    fatal = [each for each in hardware.troubles if each.meaning.gravity == "fatal"]
    damage = [each for each in hardware.troubles if each.meaning.gravity == "damage"]
    if not fatal and not damage:
        return
    found = replace(_account(fatal or damage), topic=GPU, outlook="fatal", fingerprint=GPU)
    if not fatal:
        advice = f"when the job has ended, an operator should {damage[0].meaning.remedy}."
        found = replace(found, outlook="harmless", advice=advice)
    yield found


def _suspected(stall: Stall) -> set[int]:
    return set(stall.found.ranks or stall.situation.waiting)


def _under_the_suspects(stall: Stall, facts: Facts) -> list[Trouble]:
    suspected = _suspected(stall)
    timely = (each for each in facts.hardware.troubles if each.is_timely)
    return [each for each in timely if not suspected.isdisjoint(numbers_of(each.ranks))]


def _waits_for_its_gpu(rank: Rank) -> bool:
    report = rank.report
    if report.process and start_of(report.process).awaits == "driver":
        return True
    is_queued = any(each.pending for each in report.nccl) or (report.device and report.waiting)
    return bool(is_queued) or host_waits(report)


@RULE.explains(Stall, decisive=True)
def _has_an_error(stall: Stall, facts: Facts) -> Iterator[Hypothesis]:
    found, near, troubles = stall.found, _under_the_suspects(stall, facts), facts.hardware.troubles
    fatal = [each for each in troubles if each.meaning.gravity == "fatal" and each.is_timely]
    # Lesser errors explain only a rank that has failed or waits for its GPU.
    if found.kind != "rank_failed":
        near = [each for each in near if any(map(_waits_for_its_gpu, each.ranks))]
    damage = [each for each in near if each.meaning.gravity == "damage"]
    own = [each for each in near if each.meaning.gravity == "own"]
    kept = () if found.kind == "transport_stall" else found.evidence
    if fatal or damage:
        better = _account(fatal or damage)
        is_over = bool(fatal) or found.kind == "rank_failed"
        better = replace(better, evidence=(*better.evidence, *kept), overrules=True)
        yield replace(better, outlook="fatal" if is_over else "waiting")
    elif own:
        better = _account(own)
        yield replace(
            better,
            advice=_FIND_THE_KERNEL,
            evidence=(*better.evidence, *kept),
            outlook=found.outlook if found.kind == "rank_failed" else "waiting",
            overrules=found.kind != "rank_failed",
            fault_in="code",
        )


@RULE.explains(Stall, decisive=True)
def _driver_is_frozen(stall: Stall, facts: Facts) -> Iterator[Hypothesis]:
    """A driver may be slow for a while, so this needs ranks that hold the job up waiting for it."""
    suspected = (facts.job.ranks.get(number) for number in sorted(_suspected(stall)))
    waiting: defaultdict[Node, list[Rank]] = defaultdict(list)
    for rank in filter(None, suspected):
        source = rank.node.evidence.get("gpus")
        is_silent = source and source.driver and source.driver.silent_s >= FROZEN_S
        if is_silent and _waits_for_its_gpu(rank):
            waiting[rank.node].append(rank)
    for node, stuck in waiting.items():
        source = node.evidence["gpus"]
        assert source.driver
        gpu = next((each for each in source.gpus if each.uuid == source.driver.asked_about), None)
        stuck = [rank for rank in stuck if gpu and rank.report.pid in gpu.pids] or stuck
        about = f" about GPU {gpu.index}" if gpu else ""
        silence = f"the driver has not answered for {format_duration(source.driver.silent_s)}"
        yield Hypothesis(
            ranks=numbers_of(stuck),
            summary=f"The GPU driver of {node.host} no longer answers a question{about}, and the "
            f"work of {name_ranks(numbers_of(stuck))} does not finish.",
            advice=f"an operator should drain {node.host}, look for Xid errors in `dmesg`, and "
            "reboot it. Start the job again elsewhere.",
            evidence=(Evidence(numbers_of(stuck), silence, user_line(stuck[0])),),
            # Before its first answer a driver may only be loading.
            outlook="fatal" if source.gpus else "waiting",
            overrules=True,
        )


@RULE.explains(Stall)
def _has_other_errors(stall: Stall, facts: Facts) -> Iterator[Hypothesis]:
    """Show them, and leave the verdict as it is."""
    if near := _under_the_suspects(stall, facts):
        yield replace(stall.found, evidence=(*stall.found.evidence, *_lines(near)))


@RULE.explains(NotStarted)
def _does_not_start(found: NotStarted, facts: Facts) -> Hypothesis:
    ranks, first = numbers_of(found.behind), found.behind[0]
    gpu = next((each for each in gpus_of(first.node) if first.report.pid in each.pids), None)
    which = name_gpu(gpu, first.node) if gpu else f"A GPU of {first.node.host}"
    summary = (
        f"{which} has not started the operation that {name_ranks(ranks)} enqueued, and that the "
        "other ranks have begun."
    )
    if gpu and gpu.idle_s >= FROZEN_S:
        return Hypothesis(
            ranks=ranks,
            summary=f"{summary} It runs no kernel at all.",
            advice=f"look for Xid errors in `dmesg` on {first.node.host}. If there are none, look "
            "for an event that the stream waits for, and that is never recorded.",
            outlook="fatal",
            overrules=True,
            fault_in="unknown",
        )
    return Hypothesis(
        ranks=ranks,
        summary=f"{summary} Earlier work on it is stuck, or only long.",
        advice=profiles.fix("check_gpu"),
        fault_in="unknown",
    )
