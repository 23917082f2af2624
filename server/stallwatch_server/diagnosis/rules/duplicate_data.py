"""Data that is read twice: by ranks that should share it out, or in the same order every epoch."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import chain

from stallwatch_agent.wire.data import Data
from stallwatch_server.diagnosis import profiles
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.facts.peers import Peers, RankData
from stallwatch_server.diagnosis.hypothesis import Hypothesis
from stallwatch_server.diagnosis.kinds import Rule
from stallwatch_server.diagnosis.model import Evidence, numbers_of
from stallwatch_server.text.words import name_ranks, sentence

RULE = Rule("ranks read the same data", "data")

_LEAST_SHARED = 3
"""``DistributedSampler`` pads each rank with one sample at most, so two ranks may share two."""
_CHECKSUM = 2**32


@RULE.explains(Peers)
def _reads_twice(peers: Peers, facts: Facts) -> Iterator[Hypothesis]:
    training = [member for member in peers.members if member.data.loaders and _trains(member)]
    yield from filter(None, [_same_samples(training, facts.job.world_size), _same_order(training)])


def _trains(member: RankData) -> bool:
    """Tell whether its first loader trains. Every rank may rightly evaluate on all the data."""
    loader, report = member.data.loaders[0], member.rank.report
    has_no_optimizer = report.step_source != "optimizer" and not profiles.has_optimizers(
        report.framework
    )
    return loader.trains or (
        bool(loader.rhythms) and (has_no_optimizer or report.step_source == "step")
    )


def _is_model_parallel(data: Data, world_size: int) -> bool:
    return data.splits_model or any(each.size != world_size for each in data.loaders[0].rhythms)


def _same_samples(members: list[RankData], world_size: int) -> Hypothesis | None:
    members = [member for member in members if member.data.loaders[0].rhythms]
    prints = [data.loaders[0].fingerprints for _, data in members]
    if len(set(chain.from_iterable(prints))) == sum(map(len, prints)):
        return None
    if any(_is_model_parallel(data, world_size) for _, data in members):
        return None
    holders: defaultdict[tuple[int, ...], list[RankData]] = defaultdict(list)
    for member, fingerprints in zip(members, prints, strict=True):
        holders[fingerprints].append(member)
    times = Counter(chain.from_iterable(holders))
    overlapping = []
    for fingerprints, alike in holders.items():
        # Samples that all look the same, such as padding or dummy input, tell nothing.
        shared = {each % _CHECKSUM for each in fingerprints if len(alike) > 1 or times[each] > 1}
        if len(shared) >= _LEAST_SHARED:
            overlapping += alike
    if len(overlapping) < 2:
        return None
    ranks = numbers_of(member.rank for member in overlapping)
    where = overlapping[0].data.loaders[0].site.where
    return Hypothesis(
        outlook="harmless",
        ranks=ranks,
        summary=(
            f"{sentence(name_ranks(ranks))} train on the same samples, so an epoch does the same "
            "work several times over."
        ),
        advice=f"give each rank its own share: {profiles.fix('shard')}",
        evidence=(Evidence(ranks, "equal values at equal indices", where),),
        topic="duplicate_data",
    )


def _same_order(members: list[RankData]) -> Hypothesis | None:
    repeating = [member for member in members if member.data.loaders[0].repeats_order]
    if not repeating:
        return None
    ranks = numbers_of(member.rank for member in repeating)
    where = repeating[0].data.loaders[0].site.where
    return Hypothesis(
        outlook="harmless",
        ranks=ranks,
        summary="The data is shuffled in the same way in every epoch, so the batches repeat.",
        advice=profiles.fix("reshuffle"),
        evidence=(Evidence(ranks, "the same order of samples in each epoch", where),),
        topic="same_shuffle",
    )
