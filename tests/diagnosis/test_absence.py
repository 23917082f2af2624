"""Which cause an absent rank is given, and when it pages."""

import pytest
from msgspec.structs import replace

from stallwatch_agent.wire.data import Data, Loader
from stallwatch_agent.wire.ledger import Site
from stallwatch_agent.wire.pause import Pause
from stallwatch_agent.wire.process import Blocker, Frame, Growth, Member, Process, ThreadState
from stallwatch_agent.wire.report import JobInfo, RankReport
from stallwatch_server.diagnosis.engine import Evaluation, audit
from stallwatch_server.diagnosis.facts.blocking import BlockingRanks
from stallwatch_server.diagnosis.facts.job import Facts
from stallwatch_server.diagnosis.model import Job, Node, Options, Rank
from stallwatch_server.incidents.stacks import merge_stacks

GB = 10**9
OPTIONS = Options(stall_after=60, busy_after=1800)


def thread(blocker, *calls, main=True, **fields):
    """A call is ``file function``, innermost first. The user's files begin with ``my``."""
    stack = tuple(
        Frame(where=f"{file}:1", function=function, user=file.startswith("my"))
        for file, function in (call.rsplit(" ", 1) for call in calls)
    )
    blocker = Blocker(kind=blocker) if isinstance(blocker, str) else blocker
    return ThreadState(main=main, stack=stack or None, blocker=blocker, **fields)


ASLEEP = thread("sleep", "my.py train")
COMPUTING = thread(None, "my.py train", working=True, cpu=1.0)
SPINNERS = thread("lock", "my_loader.py fill", main=False, working=True, count=40, wakes=200)
GETTING = thread("lock", "threading.py Condition.wait", "queue.py Queue.get", "my.py train")


def rank(*threads, number=0, quiet_s=100.0, seen=None, **fields):
    working = any(each.working for each in threads)
    seen = {"worked_s": quiet_s if working else None, "python": True, **(seen or {})}
    process = Process(pid=100 + number, threads=threads, working=working, seen_s=quiet_s, **seen)
    fields = {"steps": 50, "progress": 50, "step_s": 0.1, "framework": "mpi4py", **fields}
    return RankReport(
        rank=number,
        world_size=2,
        pid=100 + number,
        quiet_s=quiet_s,
        process=process if threads else None,
        **fields,
    )


def job_of(*reports):
    node = Node("n", "host", 0.0)
    ranks = {report.rank: Rank(report, node) for report in reports}
    return Job("job", JobInfo(name="job"), 0, len(ranks), ranks, [node], 0.0)


def explain(*reports, waiting=(), stalled_s=None, options=OPTIONS):
    job = job_of(*reports)
    stalled_s = stalled_s or min(report.quiet_s for report in reports)
    held = BlockingRanks(blocking=list(job.ranks.values()), waiting=waiting, stalled_s=stalled_s)
    run = Evaluation(Facts(job, 0.0, options))
    finding, _ = run.first_of(lambda _: held)
    assert not run.record.errors
    return finding


def verdict(*reports, **options):
    finding = explain(*reports, **options)
    return finding and (finding.kind, finding.severity)


@pytest.mark.parametrize(
    ("main", "quiet_s", "expected"),
    [
        (ASLEEP, 9, None),
        (ASLEEP, 11, ("blocked", "notice")),
        (ASLEEP, 59, ("blocked", "notice")),
        (ASLEEP, 60, ("blocked", "page")),
        (COMPUTING, 11, ("slow_phase", "notice")),
        (COMPUTING, 1799, ("slow_phase", "notice")),
        (COMPUTING, 1800, ("slow_phase", "page")),
    ],
)
def test_timing(main, quiet_s, expected):
    assert verdict(rank(main, quiet_s=quiet_s)) == expected


def test_long_steps_stretch_only_the_time_that_work_gets():
    assert verdict(rank(ASLEEP, step_s=90, quiet_s=61)) == ("blocked", "page")
    assert verdict(rank(COMPUTING, step_s=2000, quiet_s=2100)) is None


def test_idleness_is_counted_from_the_last_work():
    assert verdict(rank(ASLEEP, seen={"worked_s": 98})) == ("slow_phase", "notice")
    assert verdict(rank(ASLEEP, seen={"worked_s": 50})) == ("blocked", "notice")
    assert verdict(rank(ASLEEP, seen={"worked_s": 40})) == ("blocked", "page")


def test_the_second_step_may_take_as_long_as_the_first():
    assert verdict(rank(ASLEEP, steps=1, age_s=200)) == ("blocked", "notice")
    assert verdict(rank(ASLEEP, steps=1, age_s=110)) == ("blocked", "page")


@pytest.mark.parametrize(
    "report",
    [
        rank(ASLEEP, steps=0),
        rank(ASLEEP, phase="waiting for scores"),
        rank(ASLEEP, phase="epoch-end upload"),
        rank(thread("sleep", "my.py save_checkpoint", "my.py run"), pause=Pause(enclosing=1)),
        rank(thread("flush", "my.py train")),
        rank(thread("file", "torch/serialization.py _save", "my.py train")),
        rank(thread("sleep", "my.py Trainer.save_checkpoint", "my.py train")),
        rank(thread("socket", "ssl.py read", "huggingface_hub/file_download.py get", "my.py f")),
        rank(thread("sleep", "torch/_inductor/codecache.py load", "my.py train")),
    ],
)
def test_a_known_long_phase_may_look_idle(report):
    assert verdict(report) == ("slow_phase", "notice")


@pytest.mark.parametrize(
    "report",
    [
        rank(thread("stdin", "my.py login"), steps=0),
        rank(thread("lock", "my.py save_checkpoint")),
        rank(ASLEEP, phase="training"),
        rank(ASLEEP, phase="epoch 3 of 10"),
        rank(ASLEEP, phase="stage two", pause=Pause(is_phase_of_steps=True)),
        rank(thread("socket", "my.py log", "my.py resume_checkpoint"), pause=Pause(enclosing=1)),
        rank(thread("socket", "my.py log", "my.py download_and_train")),
        rank(thread("socket", "my.py forward", "my_megatron.py checkpoint", "my.py run")),
        rank(thread("socket", "my.py f", "deepspeed/activation_checkpointing/c.py checkpoint")),
        rank(thread("sleep", "my.py validate")),
        rank(thread("sleep", "my.py forward", "torch/utils/checkpoint.py checkpoint", "my.py f")),
        rank(thread("sleep", "my.py forward", "torch/_dynamo/eval_frame.py compile_wrapper")),
        rank(thread("stdin", "my.py ask"), SPINNERS),
    ],
)
def test_what_only_resembles_a_long_phase_pages(report):
    assert verdict(report) == ("blocked", "page")


def test_a_rank_that_polls_is_not_blamed_while_another_works():
    finding = explain(rank(ASLEEP), rank(COMPUTING, number=1))
    assert (finding.kind, finding.severity, finding.ranks) == ("slow_phase", "notice", (1,))
    just_done = rank(ASLEEP, number=1, seen={"worked_s": 90})
    assert verdict(rank(ASLEEP), just_done) == ("blocked", "notice")


def test_a_question_on_stdin_is_blamed_while_another_works():
    finding = explain(rank(thread("stdin", "my.py ask")), rank(COMPUTING, number=1))
    assert (finding.kind, finding.severity, finding.ranks) == ("blocked", "page", (0,))


def test_the_holder_of_a_file_lock_is_blamed_rather_than_its_queue():
    queued = thread(Blocker(kind="file_lock", target="/c.lock", pids=(101,)), "my.py cache")
    finding = explain(rank(queued), rank(ASLEEP, number=1))
    assert (finding.ranks, finding.waiting) == ((1,), (0,))


def test_a_rank_that_goes_on_alone_or_is_unobserved_waits_for_busy_after():
    alone = rank(quiet_s=0.1)
    assert verdict(alone, waiting=(1,), stalled_s=500) == ("slow_phase", "notice")
    assert verdict(alone, waiting=(1,), stalled_s=1800) == ("slow_phase", "page")
    unseen = explain(rank())
    assert unseen.severity == "notice"
    assert "could not be observed" in unseen.summary


def test_a_dead_worker_is_a_stall_even_at_start_up():
    dead = Member(pid=7, parent=100, command="python my.py", state="dead", status=-9)
    finding = explain(rank(GETTING, steps=0, seen={"relatives": (dead,)}))
    assert (finding.kind, finding.severity) == ("input_stall", "page")
    assert "was killed by SIGKILL" in finding.evidence[0].what


def test_threads_that_are_waited_for_are_no_rivals():
    joining = thread("lock", "threading.py Thread.join", "my.py train")
    assert verdict(rank(joining, SPINNERS, seen={"starved_s": 99})) == ("slow_phase", "notice")
    assert verdict(rank(GETTING, SPINNERS)) == ("gil_contention", "page")
    assert verdict(rank(GETTING, SPINNERS, seen={"read": 1e6})) == ("slow_phase", "notice")


def crawling(slowdown, starved_s, lengths=(8, 8)):
    site = Site(where="my.py:1")
    data = [Data(loaders=(Loader(site=site, length=length),)) for length in lengths]
    seen = {"starved_s": starved_s}
    main = thread("lock", "my.py train")
    starved = rank(main, SPINNERS, quiet_s=1.0, seen=seen, slowdown=slowdown, data=data[0])
    job = job_of(starved, rank(number=1, quiet_s=0, data=data[1]))
    return next(iter(audit(job, 0.0, OPTIONS).findings), None)


def test_a_crawl_pages_when_it_is_tenfold_and_lasts():
    assert crawling(2, 100) is None
    assert crawling(7, 100).severity == "notice"
    assert crawling(20, 30).severity == "notice"
    finding = crawling(20, 61)
    assert (finding.severity, finding.ranks, finding.stalled_s) == ("page", (0,), None)
    assert "Batch counts are equal" in finding.summary
    assert "equal" not in crawling(20, 61, lengths=(8, 9)).summary


def growing(room=1000 * GB, **seen):
    growth = Growth(resource="memory", start=GB, now=3 * GB, over_s=100, room=room)
    return {"growth": (growth,), **seen}


def test_growth_that_could_be_work_is_given_time():
    helper = replace(SPINNERS, count=1)
    assert verdict(rank(ASLEEP, seen=growing())) == ("resource_leak", "page")
    assert verdict(rank(GETTING, helper, seen=growing())) == ("resource_leak", "page")
    assert verdict(rank(GETTING, helper, seen=growing(read=1e7))) == ("slow_phase", "notice")
    assert verdict(rank(COMPUTING, seen=growing())) == ("slow_phase", "notice")
    assert verdict(rank(COMPUTING, seen=growing(room=GB))) == ("resource_leak", "page")
    assert verdict(rank(COMPUTING, seen=growing(), quiet_s=1800)) == ("resource_leak", "page")


def test_ranks_in_mpi_finalize_wait_for_the_one_that_hangs():
    finalizing = rank(thread(None, working=True), stage="finalizing")
    handler = rank(thread("sleep", "my.py upload"), number=1, stage="script_ended")
    finding = explain(finalizing, handler)
    assert (finding.kind, finding.severity) == ("exit_hang", "page")
    assert (finding.ranks, finding.waiting) == ((1,), (0,))
    assert "atexit handler upload" in finding.summary


def test_a_finished_script_that_still_writes_is_not_hung():
    writing = rank(ASLEEP, stage="script_ended", seen={"wrote_s": 99})
    assert verdict(writing) == ("slow_phase", "notice")


def test_a_notebook_is_idle_between_cells_but_can_hang_in_one():
    kernel = ("ipykernel/kernelapp.py start", "runpy.py _run_code")
    idle = thread("poll", "selectors.py select", *kernel)
    assert verdict(rank(idle, quiet_s=9999)) is None
    cell = ("IPython/core/interactiveshell.py run_code", "ipykernel/zmqshell.py run_cell")
    assert verdict(rank(thread("sleep", "my.py train", *cell, *kernel))) == ("blocked", "page")


def test_thousands_of_ranks_give_a_short_finding():
    reports = [rank(ASLEEP, number=number) for number in range(4095)]
    finding = explain(*reports, rank(thread("socket", "my_log.py send"), number=4095))
    assert len(finding.ranks) == 4096
    assert [(len(line.ranks), line.where) for line in finding.evidence] == [
        (1, "my_log.py:1"),
        (4095, "my.py:1"),
    ]


def test_stacks_are_merged_with_the_odd_one_first():
    odd = thread("stdin", "my_login.py ask")
    merged = merge_stacks(job_of(rank(ASLEEP), rank(odd, number=1), rank(ASLEEP, number=2)))
    assert [(each.ranks, each.frames[0].function) for each in merged] == [
        ([1], "ask"),
        ([0, 2], "train"),
    ]
    tied = job_of(rank(ASLEEP), rank(odd, number=1))
    assert merge_stacks(tied, suspects=[1])[0].ranks == [1]


def test_a_first_sleep_is_waited_out_if_it_will_end_soon():
    first = {"framework": None, "steps": 0, "progress": 1}
    assert verdict(rank(ASLEEP, seen={"nap_s": 120}, **first)) == ("blocked", "notice")
    assert verdict(rank(ASLEEP, seen={"nap_s": 3600}, **first)) == ("blocked", "page")
    assert verdict(rank(ASLEEP, seen={"nap_s": 120})) == ("blocked", "page")
    evaluating = thread("sleep", "my.py validate")
    assert verdict(rank(evaluating, seen={"nap_s": 120})) == ("blocked", "notice")


def test_an_iterator_is_given_time_to_close():
    def at_the_loop(quiet_s, where="my.py:1", exhausted=True):
        data = Data(loaders=(Loader(site=Site(where=where), exhausted=exhausted),))
        return verdict(rank(thread("lock", "my.py train"), data=data, quiet_s=quiet_s))

    assert at_the_loop(65) == ("blocked", "notice")
    assert at_the_loop(70) == ("blocked", "page")
    assert at_the_loop(65, exhausted=False) == ("blocked", "page")
    assert at_the_loop(65, where="my.py:2") == ("blocked", "page")


def test_only_the_idleness_that_was_observed_counts():
    assert verdict(rank(ASLEEP, seen={"observed_s": 20})) == ("blocked", "notice")


def test_a_busy_teardown_is_given_time():
    busy = thread(None, working=True)
    hasty = Options(stall_after=4)
    assert explain(rank(busy, stage="finalizing", quiet_s=20), options=hasty).severity == "notice"
    assert verdict(rank(busy, stage="finalizing", quiet_s=200)) == ("exit_hang", "page")
