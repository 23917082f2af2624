"""Where the last collectives of ranks part."""

from collections import Counter

from stallwatch_agent.wire.ledger import Call, Group, Ledger, Site, Tensors, Thread, Wait
from stallwatch_agent.wire.report import JobInfo, RankReport
from stallwatch_server.diagnosis.model import Job, Node, Rank
from stallwatch_server.incidents.histories import compare_histories

OPERATIONS = {"a": "allreduce", "b": "barrier", "l": "allreduce", "r": "bcast", "R": "bcast"}
REMEMBERED = 32


def ledger(made, waits=True, name=None):
    """Each letter is a call from a line of its own. With ``name``, they pair by name."""
    counts = Counter(made)
    index = {letter: place for place, letter in enumerate(counts)}
    calls = tuple(
        Call(
            group=0,
            op=OPERATIONS[letter],
            needs="all",
            site=Site(where=f"{letter}:1"),
            submitted=count,
            pending=int(waits and letter == made[-1]),
        )
        for letter, count in counts.items()
    )
    group = Group(
        key="world",
        label="world",
        pairing="name" if name else "order",
        members=((0, 4, 1),),
        submitted=0 if name else len(made),
        recent=tuple(index[letter] for letter in made[-REMEMBERED:]),
    )
    last = index[made[-1]]
    return Ledger(
        groups=(group,),
        calls=calls,
        tensors=(Tensors(call=last, names=(name,), submitted=1, pending=waits),) if name else (),
        threads=(Thread(waits=(Wait(call=last, number=len(made), name=name),) * waits),),
    )


def compare(*ledgers, suspects=()):
    node = Node("node", "host", 0)
    ranks = {
        number: Rank(RankReport(rank=number, world_size=len(ledgers), pid=1), node, one)
        for number, one in enumerate(ledgers)
    }
    job = Job("job", JobInfo(name="job"), 0, len(ranks), ranks, [node], 0)
    (history,) = compare_histories(job, suspects)
    return history


def at_parting(history):
    operations = (lane.operations[history.parts_at] for lane in history.lanes)
    return [operation and operation.where[0] for operation in operations]


def test_equal_ranks_share_a_lane_and_the_blamed_come_first():
    history = compare(ledger("aaaa"), ledger("aaab"), ledger("aaaa"), suspects=[1])
    assert [lane.ranks for lane in history.lanes] == [[1], [0, 2]]
    assert at_parting(history) == ["b", "a"]
    assert [one.pending for one in history.lanes[0].operations] == [False, False, False, True]


def test_a_silent_pairing_long_before_the_hang_is_found():
    history = compare(ledger("aaaa" + "a" * 20 + "b"), ledger("aaal" + "a" * 21))
    assert history.numbers[history.parts_at] == 4 and at_parting(history) == ["a", "l"]
    assert history.numbers[-1] == 25 and len(history.numbers) < 12


def test_lines_of_their_own_for_one_collective_are_no_parting():
    history = compare(ledger("arara"), ledger("aRaR", waits=False))
    assert at_parting(history) == ["a", None]
    assert history.lanes[1].waits_in is None


def test_ranks_that_all_submitted_the_same_do_not_part():
    history = compare(ledger("aba"), ledger("aba"))
    assert history.parts_at is None and len(history.lanes) == 1


def test_a_rank_too_far_ahead_to_remember_the_parting():
    history = compare(ledger("a" * 500), ledger("a" * 5, waits=False))
    assert history.numbers == [3, 4, 5, 6, 498, 499, 500]
    assert at_parting(history) == [None, None]


def test_names_meet_at_what_completed():
    history = compare(ledger("aabaa", name="fc"), ledger("abal", name="loss"))
    assert [lane.operations[history.parts_at].what for lane in history.lanes] == [
        'allreduce "fc"',
        'allreduce "loss"',
    ]
    before = [[one.where for one in lane.operations[: history.parts_at]] for lane in history.lanes]
    assert before == [["a:1", "b:1", "a:1"]] * 2


def test_many_histories_are_cut_down_to_the_blamed_and_the_commonest():
    odd = [ledger("a" * count) for count in range(1, 21)]
    history = compare(*odd, *[ledger("a" * 30)] * 100, suspects=range(20))
    assert [len(lane.ranks) for lane in history.lanes] == [1, 1, 1, 1, 1, 100]
    assert history.ranks_omitted == 15
