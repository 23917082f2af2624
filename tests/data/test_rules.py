"""Each rule beside its healthy twins, from the probe to the finding, in virtual time."""

import subprocess
import sys
import textwrap
from pathlib import Path

import msgspec
import pytest

from stallwatch_agent.wire.data import Data
from stallwatch_agent.wire.report import JobInfo, RankReport
from stallwatch_server.diagnosis.engine import audit
from stallwatch_server.diagnosis.model import Job, Node, Options, Rank
from stallwatch_server.diagnosis.policy.choice import without_echoes

RANKS = Path(__file__).with_name("virtual_ranks.py")


@pytest.fixture
def play(tmp_path):
    """Gives ``(second, finding)`` for every second. The odd ranks' reports are ``lag`` old."""

    def play(script, size=4, lag=0, options=None, generation=0):
        (tmp_path / "job.py").write_text(textwrap.dedent(script).lstrip())
        subprocess.run([sys.executable, RANKS, "job.py", str(size), "."], cwd=tmp_path, check=True)
        texts = [(tmp_path / f"{rank}.json").read_bytes() for rank in range(size)]
        reports = [msgspec.json.decode(text, type=list[Data | None]) for text in texts]
        found = []
        for second in range(max(map(len, reports))):
            ranks = {}
            for rank, own in enumerate(reports):
                seen = max(second - lag * (rank % 2), 0)
                report = RankReport(
                    rank=rank,
                    world_size=size,
                    pid=rank,
                    framework="mpi4py",
                    generation=generation,
                    data=own[min(seen, len(own) - 1)],
                )
                ranks[rank] = Rank(report, Node(str(rank), "host", seen))
            job = Job("job", JobInfo(name="job"), 0, size, ranks, [], 0)
            audited = audit(job, second, options or Options())
            assert not audited.errors
            found += [(second + 1, f) for f in without_echoes(audited.findings, None)]
        return found

    return play


def verdicts(found):
    return {(finding.kind, finding.severity, finding.ranks) for _, finding in found}


def pages(found):
    return {verdict for verdict in verdicts(found) if verdict[1] == "page"}


def text(finding):
    return " ".join([finding.summary, *(line.what for line in finding.evidence)])


@pytest.mark.parametrize(
    ("lengths", "blamed"),
    [([900, 900, 890, 900], (2,)), ([900, 901, 900], (1,)), ([890, 900], (0,))],
)
def test_uneven_lengths_are_paged_in_the_first_batches(play, lengths, blamed):
    found = play(
        f"""
        for batch in track(range({lengths}[rank])):
            work(30 if batch == 0 else 0.1)
            allreduce()
        """,
        size=len(lengths),
    )
    second, first = found[0]
    assert verdicts(found) == {("uneven_batches", "page", blamed)}
    assert second <= 32
    assert (
        f"at batch {min(lengths) + 1}, in about {'89' if min(lengths) < 900 else '90'} s"
        in text(first)
    )
    assert first.evidence[0].where == "job.py:1"


@pytest.mark.parametrize("short", [9, 0])
def test_a_stream_is_judged_when_a_rank_runs_out(play, short):
    found = play(
        f"""
        for epoch in range(3):
            for batch in track(each for each in range({short} if rank == 1 else 30)):
                work(0.3)
                allreduce()
        """,
        lag=2,
    )
    assert verdicts(found) == {("uneven_batches", "page", (1,))}
    assert f"ran out of data after {short} batches in epoch 1" in text(found[0][1])


def test_a_loop_that_may_end_early_is_a_notice_until_a_rank_runs_out(play):
    found = play(
        """
        for epoch in range(2):
            for batch in track(range(50 - 10 * (rank == 2))):
                work(0.2)
                allreduce()
                if chance.random() > 2:
                    break
        """
    )
    assert [f.severity for second, f in found if second in (2, 12)] == ["notice", "page"]


def test_lengths_that_differ_by_a_round_of_accumulation_are_paged(play):
    found = play(
        """
        for batch in track(range(104 if rank else 100)):
            work(0.05)
            if batch % 4 == 3:
                allreduce()
        """
    )
    assert verdicts(found) == {("uneven_batches", "page", (0,))}


RIGHTLY_UNEVEN = {
    "no collectives": """
        for epoch in range(3):
            for batch in track(range(20 + rank)):
                work(0.1)
            allreduce()
        """,
    "evaluation at the same line": """
        for epoch in range(3):
            for trains in (True, False):
                for batch in track(range(40 if trains else 20 + rank)):
                    work(0.1)
                    if trains:
                        allreduce()
        """,
    "less than a round of accumulation": """
        for batch in track(range(100 + rank)):
            work(0.05)
            if batch % 4 == 3:
                allreduce()
        """,
    "half the batch size, twice the accumulation": """
        factor = 1 + rank % 2
        for batch in track(range(50 * factor)):
            work(0.1 / factor)
            if batch % factor == factor - 1:
                allreduce()
        """,
    "groups with their own data": """
        for batch in track(range(50 + 20 * (rank % 2))):
            work(0.1)
            allreduce([rank % 2, rank % 2 + 2])
        """,
    "one more is fetched before the break": """
        for epoch in range(3):
            for batch in track(range(20 + rank)):
                if batch == 20:
                    break
                work(0.1)
                allreduce()
        """,
    "batches past the shortest are passed over": """
        for epoch in range(3):
            for index, batch in enumerate(track(range(20 + 3 * rank))):
                work(0.1)
                if index < 20:
                    allreduce()
        """,
    "short ranks make dummy steps": """
        for batch in track(range(20 + 3 * rank)):
            work(0.1)
            allreduce()
        for dummy in range(9 - 3 * rank):
            allreduce()
        """,
    "an endless generator": """
        def endless():
            while True:
                yield from track(range(20 + rank))
        batches = endless()
        for number in range(100):
            next(batches)
            work(0.1)
            allreduce()
        """,
    "a new iterator when the old one ends": """
        data = track(range(20 + rank))
        batches = iter(data)
        for number in range(150):
            try:
                next(batches)
            except StopIteration:
                batches = iter(data)
                next(batches)
            work(0.1)
            allreduce()
            if number % 10 == 0:
                allreduce()
        """,
    "a length that lies": """
        class Stream:
            def __len__(self):
                return 100 + rank
            def __iter__(self):
                yield from range(30)
        for epoch in range(2):
            for batch in track(Stream()):
                work(0.1)
                allreduce()
        """,
}


@pytest.mark.parametrize("name", RIGHTLY_UNEVEN)
def test_rightly_uneven_loops_page_nobody(play, name):
    assert not pages(play(RIGHTLY_UNEVEN[name], lag=1))


def test_a_loop_keeps_its_epochs_when_python_optimises_it(play):
    found = play(
        """
        for epoch in range(1, 31):
            for _ in enumerate(track(each for each in range(9 - (rank == 1 and epoch == 20)))):
                work(0.1)
                allreduce()
        """
    )
    assert "after 8 batches in epoch 20" in text(found[0][1])


def test_counts_are_not_compared_after_an_elastic_reset(play):
    script = "for batch in track(range(30 + rank)):\n  work(0.1)\n  allreduce()"
    assert not play(script, generation=1)


SLIPPING = """
    for epoch in range(1, 4):
        for batch in track(range(1, 101)):
            work(0.05)
            slips = rank == 1 and (epoch, batch) == {moment}
            for attempt in range({times} if slips else int(batch % {gap} == 0)):
                allreduce()
            if batch % 50 == 25:
                allreduce(shape="1")
    """


@pytest.mark.parametrize(
    ("moment", "times", "gap", "size", "lag"),
    [
        ((1, 1), 0, 1, 4, 0),
        ((2, 37), 0, 1, 2, 0),
        ((1, 100), 0, 1, 3, 0),
        ((2, 37), 2, 1, 2, 0),
        ((1, 60), 0, 1, 4, 2),
        ((2, 10), 0, 5, 4, 0),
    ],
)
def test_step_drift_names_the_batch(play, moment, times, gap, size, lag):
    found = play(SLIPPING.format(moment=moment, times=times, gap=gap), size, lag)
    second, first = found[0]
    assert verdicts(found) == {("step_drift", "page", (1,))}
    verb = "repeating" if times else "skipping"
    assert f"since {verb} batch {moment[1]} of epoch {moment[0]}" in text(first)
    assert second - ((moment[0] - 1) * 100 + moment[1]) * 0.051 <= 2 + 2 * lag


def test_step_drift_in_a_loop_whose_ranks_often_skip_together(play):
    found = play(
        """
        for batch in track(range(200)):
            work(0.05)
            if batch % 17 and (rank, batch) != (3, 110):
                allreduce()
        """
    )
    assert verdicts(found) == {("step_drift", "page", (3,))}


def test_step_drift_by_the_scripts_own_steps(play):
    found = play(
        """
        for number in range(1, 60):
            work(0.1)
            if (rank, number) != (2, 20):
                allreduce()
            step()
        """
    )
    assert verdicts(found) == {("step_drift", "page", (2,))}
    assert "skipping step 20" in text(found[0][1])


IN_STEP = {
    "all skip": """
        for batch in track(range(200)):
            work(0.05)
            if batch % 17:
                allreduce()
        """,
    "every rank takes its n-th batch": """
        for batch in track(range(400)):
            if batch % size == rank:
                work(0.1)
                allreduce()
        """,
    "a generator filters": """
        def fit():
            for batch in track(range(10_000)):
                if chance.random() > 0.02:
                    yield batch
        for number, batch in zip(range(200), fit()):
            work(0.05)
            allreduce()
        """,
    "accumulation up to a number of tokens": """
        tokens = steps = 0
        for batch in track(range(10_000)):
            work(0.02)
            tokens += chance.randint(10, 100)
            if tokens > 200:
                allreduce()
                tokens, steps = 0, steps + 1
            if steps == 100:
                break
        """,
    "a sub-group logs": """
        for batch in track(range(200)):
            work(0.05)
            allreduce()
            if rank < 2 and batch % 30 == 0:
                allreduce([0, 1])
        """,
}


@pytest.mark.parametrize("name", IN_STEP)
def test_ranks_that_keep_step_show_nothing(play, name):
    assert not play(IN_STEP[name], lag=3)


SIZED = """
    def batches():
        for number in range({steps}):
            yield {{"text": [Shaped({shape})]}}
    for batch in track(batches()):
        rows, columns = batch["text"][0].shape
        work(0.02 + rows * columns * 1e-5)
        allreduce()
    """


@pytest.mark.parametrize(
    ("shape", "unit", "by"),
    [
        ("48 if rank == 2 else 32, 100", "50% more samples", 20),
        ("36 if rank == 2 else 32, 100", "12% more samples", 20),
        ("32, chance.randint(50, 150) * (2 if rank == 2 else 1)", "more elements", 20),
        ("32, int(chance.randint(20, 180) * (1.2 if rank == 2 else 1))", "more elements", 120),
    ],
)
def test_imbalance_is_paged_and_is_no_straggler(play, shape, unit, by):
    found = play(SIZED.format(shape=shape, steps=by * 20), lag=2)
    second, first = next(each for each in found if each[1].severity == "page")
    assert pages(found) == {("imbalanced_shards", "page", (2,))}
    assert second <= by
    assert unit in text(first)
    assert "% of the job's time" in text(first)
    assert all(finding.kind != "straggler" for at, finding in found if at == second)


@pytest.mark.parametrize(
    "shape",
    [
        "chance.randint(1, 64), 100",
        "32, int(20 * chance.lognormvariate(0, 1.5)) + 1",
        "34 if rank == 2 else 32, 100",
        "8 if rank == 2 else 32, 100",
        "8 * 2 ** (number // 700), 100",
        "8 + number // 20, 100",
        "64 if rank == 2 else 32, 50 if rank == 2 else 100",
        "64 if rank == 2 and 500 < number < 600 else 32, 100",
    ],
)
def test_variation_is_no_imbalance(play, shape):
    assert not play(SIZED.format(shape=shape, steps=2000), lag=5)


def test_the_tolerance_is_a_setting(play):
    script = SIZED.format(shape="48 if rank == 2 else 32, 100", steps=400)
    found = play(script, options=Options(imbalance=0.6))
    assert verdicts(found) == {("straggler", "notice", (2,))}
    assert "more data" in text(found[0][1])


TIMED = """
    def batches():
        for number in range(400):
            work({fetch})
            yield Shaped(8, 8)
    for number, batch in enumerate(track(batches())):
        work(({compute}) * chance.uniform(0.95, 1.05))
        allreduce()
    """


@pytest.mark.parametrize(
    ("fetch", "compute", "cause", "severities"),
    [
        ("0", "0.2 if rank == 1 else 0.1", "slow machine", {"notice", "page"}),
        ("0", "0.128 if rank == 1 else 0.1", "slow machine", {"notice"}),
        ("0.4 * (rank == 1 and number % 4 == 0)", "0.1", "slow input", {"notice", "page"}),
    ],
)
def test_stragglers_are_told_apart(play, fetch, compute, cause, severities):
    found = play(TIMED.format(fetch=fetch, compute=compute))
    assert verdicts(found) == {("straggler", severity, (1,)) for severity in severities}
    assert all(cause in text(finding) for _, finding in found)


def test_a_straggler_shows_with_no_loader_and_no_steps(play):
    found = play("for number in range(300):\n  work(0.15 if rank == 1 else 0.05)\n  allreduce()")
    assert pages(found) == {("straggler", "page", (1,))}


NO_STRAGGLERS = {
    "rank 0 saves often": TIMED.format(fetch=0, compute="1 if rank == number % 5 == 0 else 0.1"),
    "a passing slowness": TIMED.format(
        fetch=0, compute="0.3 if rank == 1 and 100 < number < 130 else 0.1"
    ),
    "all slow down": TIMED.format(fetch=0, compute="0.1 if number < 200 else 0.4"),
    "a rank saves, with no loader": """
        for number in range(400):
            work(2 if rank == 1 and number % 20 == 0 else 0.05)
            allreduce()
        """,
    "groups do different work": """
        for batch in track([Shaped(8 + 8 * (rank == 3), 8)] * 300):
            work(0.2 if rank == 3 else 0.1)
            allreduce([3] if rank == 3 else [0, 1, 2])
            if rank == 3:
                allreduce()
            else:
                allreduce()
        """,
}


@pytest.mark.parametrize("name", NO_STRAGGLERS)
def test_what_does_not_last_is_no_straggler(play, name):
    assert not play(NO_STRAGGLERS[name], lag=4)


def test_a_slow_pipeline_stage_is_only_a_notice(play):
    script = TIMED.format(fetch=0, compute="0.2 if rank == 1 else 0.1") + "    send()"
    assert verdicts(play(script)) == {("straggler", "notice", (1,))}


READING = """
    for batch in track([[{first} + 100 * n + i for i in range(16)] for n in range(30)]):
        work(0.1)
        {communicate}
    """


@pytest.mark.parametrize(
    ("first", "communicate", "expected"),
    [
        ("0", "allreduce()", (0, 1, 2, 3)),
        ("10_000 * max(rank, 1)", "allreduce()", (0, 1)),
        ("10_000 * rank", "allreduce()", None),
        ("-100 * n - i", "allreduce()", None),
        ("0", "pass", None),
        ("0", "allreduce(shape='16x512')", None),
        ("0", "send(), allreduce()", None),
        ("10_000 * (rank % 2)", "allreduce([rank % 2, rank % 2 + 2]), allreduce()", None),
    ],
    ids=["all", "two", "shards", "dummy", "evaluation", "tensor", "pipeline", "two dimensions"],
)
def test_duplicates_among_data_parallel_ranks_only(play, first, communicate, expected):
    found = play(READING.format(first=first, communicate=communicate))
    assert verdicts(found) == ({("duplicate_data", "notice", expected)} if expected else set())
