"""Every rank that can be seen has submitted its part, and nothing completes."""

from stallwatch_server.diagnosis.facts.blocking import NobodyMissing
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule

RULE = Rule("collectives do not complete", "machine")


@RULE.explains(NobodyMissing)
def _does_not_complete(found: NobodyMissing, facts: Facts) -> Hypothesis:
    summary = "Every rank has submitted its part, and nothing completes."
    if found.is_flowing:
        summary = "Data is still flowing, but the operation is slow."
    elif found.is_first:
        summary = "Every rank is in its first operation, and they may still be connecting."
    summary, advice = found.unseen or (
        summary,
        "look at the network between the nodes: links, firewalls, the interface that the "
        "framework chose. With GPUs, look for Xid errors in `dmesg`.",
    )
    return Hypothesis(ranks=(), summary=summary, advice=advice)
