"""Every rank that can be seen has submitted its part, and nothing completes."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from stallwatch_server.diagnosis.facts import fabric
from stallwatch_server.diagnosis.facts.blocking import NobodyMissing
from stallwatch_server.diagnosis.facts.device import advice_on, name_device
from stallwatch_server.diagnosis.facts.failure import FirstFailure
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.hypothesis import Hypothesis, Stall
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Evidence, FaultIn, Node, Rank, numbers_of
from stallwatch_server.diagnosis.policy.durations import RETRIES_TAKE_S
from stallwatch_server.text.words import name_hosts, sentence

RULE = Rule("collectives do not complete", "machine", may_be_the_machine=True)

_NETWORK = "the network between the nodes: links, firewalls, the interface that the framework chose"
_LINES_LISTED = 4


def _summary(found: NobodyMissing) -> str:
    if found.is_flowing:
        return "Data is still flowing, but the operation is slow."
    if found.has_started:
        stuck = "Data is stuck in transit." if found.loses_data else "A GPU or a link holds it up."
        return f"The operation has started on every rank, and does not complete. {stuck}"
    if found.is_first:
        return "The ranks are in a group's first operation, and they may still be connecting."
    one = name_device(found.suspects)
    either = f" A {one} or the network holds it up, or a {one} still works through a long queue."
    return (
        f"Every rank has submitted its part, and nothing completes.{either * bool(found.suspects)}"
    )


@RULE.explains(NobodyMissing)
def _does_not_complete(found: NobodyMissing, facts: Facts) -> Hypothesis:
    if found.unseen:
        return Hypothesis(
            ranks=(), summary=found.unseen[0], advice=found.unseen[1], fault_in="unknown"
        )
    if not found.suspects:
        advice = f"look at {_NETWORK}. With GPUs, look for Xid errors in `dmesg`."
        fault_in: FaultIn = "unknown" if found.is_flowing else "machine"
        return Hypothesis(ranks=(), summary=_summary(found), advice=advice, fault_in=fault_in)
    suspects, hosts = numbers_of(found.suspects), sorted({r.node.host for r in found.suspects})
    is_the_link = found.loses_data and not found.is_flowing
    device = name_device(found.suspects)
    parts = "the link" if is_the_link else f"the {device}s and links"
    check = "look at" if is_the_link else f"{advice_on(device)} Then look at"
    return Hypothesis(
        ranks=suspects if len(suspects) < len(found.waiting) or is_the_link else (),
        summary=_summary(found),
        advice=f"{check} {_NETWORK}.",
        evidence=(Evidence(suspects, f"suspected, for {parts} of {name_hosts(hosts)}"),),
        fault_in="machine" if is_the_link else "unknown",
    )


@RULE.explains(Stall, decisive=True)
def _port_fails(stall: Stall, facts: Facts) -> Iterator[Hypothesis]:
    """A port explains only an operation that does not complete, or that has ended in an error."""
    found, situation, job = stall.found, stall.situation, facts.job
    has_failed = isinstance(situation, FirstFailure) and situation.first.manner == "struck"
    if not (has_failed or isinstance(situation, NobodyMissing)) or len(job.nodes) < 2:
        return
    on_node: defaultdict[Node, list[Rank]] = defaultdict(list)
    for rank in job.ranks.values():
        on_node[rank.node].append(rank)
    faults, retries = [], []
    for node, ranks in on_node.items():
        still_s = max(rank.report.silent_s for rank in ranks) + has_failed * RETRIES_TAKE_S
        for port in fabric.ports_of(node):
            name, numbers = f"port {port.name} of {node.host}", numbers_of(ranks)
            if fault := fabric.fault_of(port, still_s):
                faults.append((not port.is_down, node.host, Evidence(numbers, f"{name} {fault}")))
            elif retry := fabric.retries_of(port, still_s):
                retries.append(Evidence(numbers, f"{name} {retry}"))
    # Errors that come with data which still flows are being corrected.
    is_flowing = isinstance(situation, NobodyMissing) and situation.is_flowing
    gravest = min((is_up for is_up, _, _ in faults), default=True)
    blamed = [(host, line) for is_up, host, line in faults if is_up == gravest]
    lines = [line for _, line in blamed][:_LINES_LISTED] + retries[:_LINES_LISTED]
    if blamed and not (is_flowing and gravest):
        hosts = name_hosts(sorted({host for host, _ in blamed}))
        yield Hypothesis(
            ranks=tuple(sorted({number for _, line in blamed for number in line.ranks})),
            summary=f"{sentence(lines[0].what)}, and the job's collectives do not complete.",
            advice=f"an operator should check the cable, the adapter and the switch's port "
            f"of {hosts}, as with `ibstat` and `mlxlink`. Start the job again elsewhere.",
            evidence=(*lines, *(found.evidence if has_failed else ())),
            outlook="fatal" if has_failed else "waiting",
            overrules=True,
            fault_in="machine",
        )
    elif lines:
        yield replace(found, evidence=(*found.evidence, *lines))
