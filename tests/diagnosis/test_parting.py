"""Where made-up ranks are said to have parted, however long ago that was."""

import random

import pytest

from tests.diagnosis.programs import Op, stall_of

LOOP = ("for train.py:10",)


def allreduce(size, line, *path, **fields):
    return Op("allreduce", range(size), line=line, path=(*LOOP, *path), **fields)


@pytest.mark.parametrize("seed", range(40))
def test_a_guarded_call_that_paired_silently_is_found(seed):
    chance = random.Random(seed)
    size, steps = chance.randint(2, 5), chance.randint(3, 60)
    culprit, moment = chance.randrange(size), chance.randrange(1, steps - 1)
    step = [allreduce(size, 11 + line) for line in range(chance.randint(1, 3))]
    extra, end = allreduce(size, 21, "if train.py:20"), Op("barrier", range(size), line=30)
    programs = [step * steps + [end] for _ in range(size)]
    programs[culprit] = [*step * moment, extra, *step * (steps - moment)]
    finding = stall_of(programs)
    assert (finding.kind, finding.ranks) == ("collective_mismatch", (culprit,))
    assert finding.evidence[0].where == "train.py:20"


def test_a_line_for_each_rank_is_no_parting():
    own = [
        Op("bcast", range(2), peer=0, line=n, path=(f"{k} train.py:4",))
        for n, k in ((5, "if"), (7, "else"))
    ]
    step, guarded = (
        allreduce(2, 11),
        Op("barrier", range(2), line=21, path=(*LOOP, "if train.py:20")),
    )
    finding = stall_of([[own[0], step], [own[1], guarded]])
    assert finding.evidence[0].where == "train.py:20"


def test_a_difference_that_the_ranks_came_back_from_is_passed_over():
    step, early = allreduce(3, 11), allreduce(3, 13, "if train.py:12")
    late, guarded = (
        allreduce(3, 15, "if train.py:14"),
        Op("scan", range(3), line=21, path=(*LOOP, "if train.py:20")),
    )
    finding = stall_of([[step, early, late, step, guarded], *[[step, late, early, step, step]] * 2])
    assert (finding.ranks, finding.evidence[0].where) == ((0,), "train.py:20")


def test_a_size_is_the_cause_only_on_one_path():
    step, other = allreduce(2, 11), allreduce(2, 12, shape="4")
    same_line = stall_of([[step, other], [step, allreduce(2, 12, shape="8")]])
    guarded = stall_of([[step, other], [step, allreduce(2, 21, "if train.py:20", shape="8")]])
    assert "shape differs" in same_line.summary
    assert "shape" not in guarded.summary + guarded.advice


def test_without_a_loader_nobody_is_said_to_have_run_out_of_data():
    step, end = allreduce(2, 11), Op("barrier", range(2), line=30)
    finding = stall_of([[step] * 5, [step] * 4 + [end]])
    assert finding.kind == "uneven_batches"
    assert "ran out" not in finding.summary


def test_where_no_condition_is_seen_the_cause_is_only_likely():
    finding = stall_of([[Op("barrier", range(2), line=5)], [Op("scan", range(2), line=9)]])
    assert (finding.certainty, finding.cause_certainty) == ("proven", "likely")
