"""A rank is stopped, as by SIGSTOP, while others run."""

from stallwatch_server.diagnosis.facts.blocking import StoppedRanks
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.stacks import user_line
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Evidence, numbers_of
from stallwatch_server.text.words import agree, format_duration, name_ranks, sentence

RULE = Rule("a rank is stopped")


@RULE.explains(StoppedRanks)
def _is_stopped(found: StoppedRanks, facts: Facts) -> Hypothesis:
    ranks, first = numbers_of(found.stopped), found.stopped[0]
    lasted = f"stopped for {format_duration(found.lasted_s or 0.0)}"
    return Hypothesis(
        ranks=ranks,
        summary=f"{sentence(name_ranks(ranks))} {agree(ranks, 'is', 'are')} stopped by a signal "
        "while the rest of the job runs.",
        advice=f"run `kill -CONT {first.report.pid}` on {first.node.host}. A rank also stops when "
        "it reads from the terminal in the background.",
        evidence=(Evidence(ranks, lasted, user_line(first)),),
    )
