"""Ranks that keep getting more samples, tokens or elements than the others."""

from collections.abc import Iterator
from statistics import median_low

from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.load import numbers_with, share_of_time, shares_of
from stallwatch_server.diagnosis.facts.peers import Peers, RankData, others
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Evidence
from stallwatch_server.text.words import agree, name_ranks, sentence

RULE = Rule("imbalanced shards", "data")

_LEAST_MEASURED_COST = 0.02
_LINES_LISTED = 4
_ADVICE = {
    "samples": "give every rank the same batch size and an equal share of the data.",
    "elements": "deal the samples out by size, not by number: shuffle before sharding, or sort by "
    "length and deal them round the ranks.",
}


def _amount(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _measured_cost(team: list[RankData], suspects: tuple[int, ...]) -> float:
    if any(rank.report.device for rank, _ in team):
        return 0.0  # The host's time says little of the work that a batch is for the GPU.
    timings = {rank.number: data.timing for rank, data in team if data.timing}
    late = [timings[number] for number in suspects if number in timings]
    usual_s = median_low([timing.work_s.mean for timing in timings.values()] or [0.0])
    return max((share_of_time(each.work_s.mean, usual_s, each) for each in late), default=0.0)


@RULE.explains(Peers)
def _gets_more(peers: Peers, facts: Facts) -> Iterator[Hypothesis]:
    if facts.overload is None:
        return
    team, name, heavy = facts.overload
    usual = median_low([share.figure.mean for share in shares_of(team, name)])
    unit = "tokens" if name == "elements" and team[0].data.are_tokens else name
    heavy = sorted(heavy, key=lambda share: -share.figure.mean)
    suspects = numbers_with(heavy)
    rest = others((member.rank for member in team), suspects)
    most, where = heavy[0].figure.mean, heavy[0].span.where
    excess = f"{most / usual - 1:.0%} more" if usual else "far more"
    cost = _measured_cost(team, suspects)
    if cost < _LEAST_MEASURED_COST:
        waste = f"If time goes with size, waiting wastes {1 - usual / most:.0%} of the job's time."
    else:
        waste = f"Waiting for {agree(suspects, 'it', 'them')} wastes {cost:.0%} of the job's time."
    evidence = [
        Evidence((share.member.rank.number,), f"{_amount(share.figure.mean)} {unit} a step", where)
        for share in heavy[:_LINES_LISTED]
    ]
    yield Hypothesis(
        outlook="fatal",
        ranks=suspects,
        waiting=rest,
        summary=(
            f"{sentence(name_ranks(suspects))} {agree(suspects, 'gets', 'get up to')} {excess} "
            f"{unit} than the median rank, step after step. {waste}"
        ),
        advice=_ADVICE[name],
        evidence=(*evidence, Evidence(rest, f"{_amount(usual)} {unit} a step (median)", where)),
        topic="imbalanced_shards",
    )
