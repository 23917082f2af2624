"""A node has stopped reporting."""

from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.nodes import LostContact, SilentNodes
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import CONTACT
from stallwatch_server.text.words import agree, name_hosts, name_ranks

RULE = Rule("a node is lost", "machine")

_CHECK = "check the power, the network link and the kernel's log of"


@RULE.explains(SilentNodes)
def _some_nodes(silent: SilentNodes, facts: Facts) -> Hypothesis:
    hosts = name_hosts(silent.hosts)
    return Hypothesis(
        ranks=silent.ranks,
        summary=f"{hosts} {agree(silent.hosts, 'has', 'have')} stopped reporting, "
        f"and the other ranks cannot go on without {name_ranks(silent.ranks)}.",
        advice=f"{_CHECK} {hosts}, then start the job again without it.",
    )


@RULE.explains(LostContact)
def _all_nodes(silent: LostContact, facts: Facts) -> Hypothesis:
    hosts = name_hosts(silent.hosts)
    possibly = "ended while the server could not hear it" if silent.was_deaf else "died"
    return Hypothesis(
        ranks=silent.ranks,
        summary=f"The server has lost contact with {hosts}, and so with the whole job. "
        f"It may have {possibly}, or may be running on without a way to the server.",
        advice=f"ask the scheduler whether the job still runs, and {_CHECK} {hosts}.",
        topic=CONTACT,
        fingerprint=str(max(facts.job.ranks[number].report.progress for number in silent.ranks)),
    )
