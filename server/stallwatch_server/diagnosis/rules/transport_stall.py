"""Every rank that can be seen has submitted its part, and nothing completes."""

from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.blocking import NobodyMissing
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Evidence, numbers_of
from stallwatch_server.text.words import name_hosts

RULE = Rule("collectives do not complete", "machine")

_NETWORK = "the network between the nodes: links, firewalls, the interface that the framework chose"


@RULE.explains(NobodyMissing)
def _does_not_complete(found: NobodyMissing, facts: Facts) -> Hypothesis:
    summary = "Every rank has submitted its part, and nothing completes."
    if found.is_flowing:
        summary = "Data is still flowing, but the operation is slow."
    elif found.is_first:
        summary = "The ranks are in a group's first operation, and they may still be connecting."
    elif found.suspects:
        summary += " A GPU or the network holds it up, or a GPU still works through a long queue."
    if found.unseen or not found.suspects:
        advice = f"look at {_NETWORK}. With GPUs, look for Xid errors in `dmesg`."
        summary, advice = found.unseen or (summary, advice)
        return Hypothesis(ranks=(), summary=summary, advice=advice)
    suspects, hosts = numbers_of(found.suspects), sorted({r.node.host for r in found.suspects})
    where = f"suspected, for the GPUs and links of {name_hosts(hosts)}"
    return Hypothesis(
        ranks=suspects if len(suspects) < len(found.waiting) else (),
        summary=summary,
        advice=f"{profiles.fix('check_gpu')} Then look at {_NETWORK}.",
        evidence=(Evidence(suspects, where),),
    )
