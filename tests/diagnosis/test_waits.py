"""Who is blamed, and how surely, for states that are hard to stage with real ranks."""

import signal

import pytest
from msgspec.structs import replace

from stallwatch_agent.wire.report import Device, Failure
from stallwatch_server.diagnosis.model import Options
from stallwatch_server.jobs.state import JobState
from tests.diagnosis.programs import ENDED, INFO, Op, report_of, stall_of
from tests.support.diagnosing import diagnose

LOOP = ("for train.py:10",)


def world_of(size):
    world = range(size)
    return Op("allreduce", world, line=11, path=LOOP), Op("barrier", world, line=20)


def finding_on_one_node(reports):
    state = JobState("job", INFO)
    state.apply(replace(reports[0], ranks=tuple(each.ranks[0] for each in reports)), 100.0)
    (finding,) = diagnose(state.views()[0], 100.0, Options()).findings
    return finding


def test_with_two_ranks_the_short_one_is_blamed():
    step, after = world_of(2)
    finding = stall_of([[step] * 10, [step] * 9 + [after]])
    assert (finding.kind, finding.ranks, finding.waiting) == ("uneven_batches", (1,), (0,))
    assert "after 9 batches" in finding.summary


def test_in_a_tie_the_short_ones_are_blamed():
    step, after = world_of(4)
    short, long = [step] * 9 + [after], [step] * 10
    assert stall_of([long, short, long, short]).ranks == (1, 3)


def test_ranks_that_have_only_just_arrived_are_named_and_counted():
    step, after = world_of(4)
    late = ([step] * 10, {"silent_s": 0.3, "quiet_s": 0.3})
    finding = stall_of([late, [step] * 10, [step] * 9 + [after], late])
    assert (finding.ranks, finding.waiting, finding.certainty) == ((2,), (0, 1, 3), "proven")
    assert [line.ranks for line in finding.evidence] == [(2,), (0, 1, 3)]

    usual, odd = Op("barrier", range(3)), Op("scan", range(3))
    assert stall_of([([usual], late[1]), [usual], [odd]]).ranks == (2,)


def test_a_rank_that_has_only_just_arrived_proves_nothing():
    step, after = world_of(2)
    assert stall_of([([step] * 10, {"silent_s": 0.3}), [step] * 9 + [after]]) is None


def test_an_empty_shard_is_uneven():
    step, after = world_of(3)
    finding = stall_of([[step], [after], [step]])
    assert (finding.kind, finding.ranks) == ("uneven_batches", (1,))


def test_a_branch_after_the_loop_is_no_uneven_shard():
    step, _ = world_of(3)
    step = Op("allreduce", range(3), line=11, path=("for train.py:9", *LOOP))
    save = Op("barrier", range(3), line=21, path=("for train.py:9", "if train.py:20"))
    finding = stall_of([[step] * 9 + [save], [step] * 10, [step] * 10])
    assert (finding.kind, finding.ranks) == ("collective_mismatch", (0,))
    assert finding.evidence[0].where == "train.py:20"


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("batches", [5, 40])
def test_a_rank_that_ran_on_in_its_own_branch_is_blamed(size, batches):
    step, after = world_of(size)
    buffers = Op("broadcast", range(size), peer=0, line=15, path=("if train.py:14",))
    usual = [step] * batches + [after]
    finding = stall_of([usual] * (size - 1) + [[step] * batches + [buffers] * 2])
    assert (finding.kind, finding.ranks) == ("collective_mismatch", (size - 1,))


def test_with_no_history_and_no_majority_all_are_blamed():
    world = range(2)
    assert stall_of([[Op("barrier", world)], [Op("scan", world)]]).ranks == (0, 1)


def test_waits_are_followed_across_groups_to_the_cycle():
    pair, world = (0, 1), range(4)
    cycle = [[Op("recv", pair, "recv", 1 - rank, 0)] for rank in pair]
    finding = stall_of([*cycle, [Op("barrier", world)], [Op("barrier", world)]])
    assert (finding.ranks, finding.waiting, finding.certainty) == ((0, 1), (2, 3), "proven")
    assert "0 -> 1 -> 0" in finding.summary


def test_a_receive_from_anyone_is_stuck_only_when_all_senders_are():
    world = range(3)
    listens = [Op("recv", world, "recv")]
    assert stall_of([listens, ([], ENDED), ([], {"waits": False})]) is None
    assert stall_of([listens, ([], ENDED), ([], ENDED)]).certainty == "proven"


def test_tags_that_differ_do_not_match():
    world = range(2)
    sent = [Op("send", world, "send", 1, 1), Op("recv", world, "recv", 1, 0)]
    assert stall_of([sent, [Op("recv", world, "recv", 0, 2)]]).certainty == "proven"
    assert stall_of([sent, [Op("recv", world, "recv", 0, 1)]]) is None


@pytest.mark.parametrize(
    "doubt", [{"reports": 1}, {"size": 3}, {"fields": {"blind": ("a hook failed",)}}]
)
def test_missing_evidence_proves_nothing(doubt):
    step, after = world_of(2)
    fields = doubt.get("fields", {})
    ranks = [([step] * 2, fields), [step, after]]
    assert stall_of(ranks, doubt.get("size"), doubt.get("reports", 2)) is None


def test_a_deadlock_with_missing_evidence_pages_after_stall_after():
    step, after = world_of(2)
    late = {"silent_s": 61.0, "blind": ("a hook failed",)}
    finding = stall_of([([step] * 2, late), ([step, after], late)])
    assert (finding.severity, finding.certainty, finding.ranks) == ("page", "likely", (1,))


def test_an_unwatched_rank_is_never_blamed():
    step, _ = world_of(3)
    finding = stall_of([([step], {"silent_s": 600.0})] * 2, size=3)
    assert (finding.severity, finding.ranks) == ("notice", ())


@pytest.mark.parametrize(("since_s", "kind"), [(0.8, None), (4, None), (70, "transport_stall")])
def test_a_long_wait_for_a_latecomer_is_not_held_against_the_network(since_s, kind):
    step, _ = world_of(2)
    finding = stall_of([([step], {"silent_s": 600.0}), ([step], {"silent_s": since_s})])
    assert (finding and finding.kind) == kind


@pytest.mark.parametrize("sender", [{"waits": False}, ENDED])
@pytest.mark.parametrize(("sent_s", "severity"), [(0.1, None), (70.0, "page")])
def test_a_message_that_was_long_awaited_gets_time_to_arrive(sender, sent_s, severity):
    receive = Op("recv", range(2), needs="recv", peer=1, tag=0)
    send = Op("send", range(2), needs="send", peer=0, tag=0)
    since_sending = {"silent_s": sent_s, "quiet_s": sent_s}
    finding = stall_of([([receive], {"silent_s": 99.0}), ([send], {**sender, **since_sending})])
    if severity is None or "stage" in sender:
        assert (finding and finding.severity) == severity
    else:
        assert finding.ranks == (1,)


def test_a_rank_that_cannot_hand_its_operation_to_the_framework_is_not_blamed():
    step, long = Op("allreduce", range(2), name="gradients"), {"silent_s": 70.0}
    finding = stall_of([([step] * 3, long), ([step] * 2, {**long, "waits": "to submit"})])
    assert (finding.kind, finding.ranks) == ("transport_stall", ())


@pytest.mark.parametrize(("waited_s", "severity"), [(70.0, "notice"), (210.0, "page")])
def test_ranks_that_were_slow_to_start_get_longer_to_connect(waited_s, severity):
    times = {"age_s": 100 + waited_s, "quiet_s": waited_s, "silent_s": waited_s}
    finding = stall_of([([], {"stage": "joining", **times})] * 2)
    assert (finding.kind, finding.severity) == ("startup_stall", severity)


def after_a_last_report(stage, framework, *, goes_on=False):
    """Rank 1's node falls silent as the job gets going."""
    step, _ = world_of(2)
    state = JobState("job", INFO)
    last = report_of(1, 2, 1, [], stage=stage)
    state.apply(replace(last, ranks=(replace(last.ranks[0], framework=framework),)), 0.0)
    for now in range(1, 100):
        steps, quiet_s = (3 + now, 0) if goes_on else (3, now)
        state.apply(report_of(0, 2, now, [step] * steps, silent_s=quiet_s, quiet_s=quiet_s), now)
    return diagnose(state.views()[0], 99.0, Options()).findings


@pytest.mark.parametrize(
    ("stage", "framework"), [("joining", "mpi4py"), ("starting", None), ("running", None)]
)
def test_a_node_that_was_last_heard_of_before_it_joined_can_be_lost(stage, framework):
    (finding,) = after_a_last_report(stage, framework)
    assert (finding.kind, finding.ranks, finding.severity) == ("node_lost", (1,), "page")
    assert after_a_last_report(stage, framework, goes_on=True) == ()


@pytest.mark.parametrize("stage", ["finalizing", "exited"])
def test_the_end_of_a_wrapper_on_a_silent_node_proves_nothing(stage):
    assert [finding.severity for finding in after_a_last_report(stage, None)] == ["notice"]


def test_the_rank_that_raised_first_is_blamed_and_not_those_it_struck():
    step, _ = world_of(3)
    own = Failure(type="KeyError", where="train.py:5", age_s=3)
    struck = Failure(type="RuntimeError", age_s=2.9, in_collective=True)
    failures = (struck, struck, own)
    finding = stall_of([([step], {"waits": False, "failure": each}) for each in failures])
    assert (finding.kind, finding.ranks, finding.severity) == ("rank_failed", (2,), "page")


@pytest.mark.parametrize(("is_last", "status"), [(True, None), (False, -signal.SIGKILL)])
def test_a_rank_that_died_waiting_is_not_blamed_before_the_others_can_report(is_last, status):
    step, after = world_of(3)
    state = JobState("job", INFO)

    def hear(rank, ops, now, **fields):
        report = report_of(rank, 3, 1, ops, stage="exited", status=status, age_s=9, **fields)
        state.apply(replace(report, last=is_last), now)

    def verdicts(now):
        findings = diagnose(state.views()[0], now, Options()).findings
        return [(finding.kind, finding.ranks, finding.certainty) for finding in findings]

    hear(0, [step, after], 100.0, waiting=True, exited_s=0.05)
    hear(1, [step, after], 100.0, waiting=True)
    assert verdicts(103.0) == []
    assert verdicts(104.5) == [("rank_failed", (0,), "likely")]
    hear(2, [step], 101.5, waits=False, exited_s=1.6)
    assert verdicts(104.5) == [("rank_failed", (2,), "proven")]
    assert diagnose(state.views()[0], 104.5, Options()).state == (
        "failed" if is_last else "stalled"
    )


@pytest.mark.parametrize(
    ("gone_s", "verdict"),
    [(3.01, (2, "proven")), (2.99, (2, "likely")), (2.0, (0, "proven"))],
)
def test_a_killed_rank_may_be_gone_later_than_those_killed_for_it(gone_s, verdict):
    step, _ = world_of(3)
    killed = {"stage": "exited", "status": -signal.SIGKILL, "ledger": None}
    reports = [
        report_of(0, 3, 1, [step] * 2, waiting=True, exited_s=3.0, **killed),
        report_of(1, 3, 1, [step] * 2, waiting=True, exited_s=2.995, **killed),
        report_of(2, 3, 1, [step], exited_s=gone_s, **killed),
    ]
    finding = finding_on_one_node(reports)
    assert (*finding.ranks, finding.certainty) == verdict


@pytest.mark.parametrize(
    ("killed_was_waiting", "status", "was_waiting", "later_s", "blamed"),
    [
        (True, -signal.SIGSEGV, False, 0.05, 1),
        (False, -signal.SIGSEGV, False, 0.05, 1),
        (True, -signal.SIGABRT, False, 0.05, 1),
        (True, 3, False, 0.05, 1),
        (True, -signal.SIGSEGV, False, 1.0, 0),
        (False, -signal.SIGSEGV, True, 0.05, 0),
        (False, -signal.SIGABRT, False, 0.05, 0),
        (True, 1, True, 0.05, 0),
    ],
)
def test_a_crashed_rank_may_be_gone_later_than_one_killed_for_it(
    killed_was_waiting, status, was_waiting, later_s, blamed
):
    step, _ = world_of(2)
    ends = [(-signal.SIGKILL, killed_was_waiting, 3.0), (status, was_waiting, 3.0 - later_s)]
    gone = {"stage": "exited", "ledger": None}
    reports = [
        report_of(rank, 2, 1, [step], status=code, waiting=waits, exited_s=ago_s, **gone)
        for rank, (code, waits, ago_s) in enumerate(ends)
    ]
    finding = finding_on_one_node(reports)
    assert finding.ranks == (blamed,)


@pytest.mark.parametrize("cleared_up_by", [-signal.SIGKILL, -signal.SIGTERM])
@pytest.mark.parametrize("place", [{"waiting": True}, {"device": Device(sync_s=0.01)}])
def test_a_rank_that_aborts_while_it_waits_comes_before_those_ended_for_it(place, cleared_up_by):
    step, _ = world_of(2)
    gone = {"stage": "exited", "ledger": None}
    finding = finding_on_one_node(
        [
            report_of(0, 2, 1, [step], status=cleared_up_by, waiting=True, exited_s=2.98, **gone),
            report_of(1, 2, 1, [step], status=-signal.SIGABRT, exited_s=3.0, **place, **gone),
        ]
    )
    assert (finding.ranks, finding.certainty, finding.severity) == ((1,), "likely", "page")
    assert finding.advice.startswith("read that rank's output")


@pytest.mark.parametrize("last_rank", ["is behind", "was refused"])
def test_a_job_that_its_library_kills_over_a_mismatch_has_no_failed_rank(last_rank):
    step, _ = world_of(4)
    usual, odd = (Op("allreduce", range(4), shape=shape, line=12) for shape in ("4", "900"))
    killed = {"stage": "exited", "status": -signal.SIGKILL, "waiting": True, "exited_s": 3.0}
    ranks = [([step, each], killed) for each in (usual, odd, usual)]
    if last_rank == "is behind":
        ranks.append(([step], {**killed, "exited_s": 3.1}))
    else:
        ranks.append(([step, usual], {**killed, "waiting": False, "waits": False, "exact": False}))
    finding = stall_of(ranks)
    assert (finding.kind, finding.ranks) == ("collective_mismatch", (1,))


def test_a_job_that_hangs_on_after_ctrl_c_is_to_be_killed():
    step, _ = world_of(3)
    failure = Failure(type="KeyboardInterrupt", where="train.py:12", age_s=70)
    interrupted = ([step], {"waits": False, "stage": "finalizing", "failure": failure})
    finding = stall_of([interrupted, interrupted, [step] * 2])
    assert (finding.kind, finding.waiting) == ("rank_failed", (2,))
    assert "Kill it" in finding.advice


def test_an_error_on_every_rank_is_a_notice():
    step, _ = world_of(2)
    crashed = {"waits": False, "failure": Failure(type="KeyError", where="train.py:5", age_s=3)}
    assert stall_of([([step], crashed)] * 2).severity == "notice"


def test_of_ranks_found_dead_together_the_one_that_was_behind_is_blamed():
    step, _ = world_of(3)
    dead = {"stage": "exited", "status": -signal.SIGKILL, "exited_s": 3.0}
    ranks = [([step] * 5, dead), ([step] * 4, {**dead, "waits": False}), ([step] * 5, dead)]
    assert stall_of(ranks).ranks == (1,)


def test_a_long_ring_of_waits_is_one_finding():
    size = 2000
    ring = [[Op("recv", range(size), "recv", (rank + 1) % size, 0)] for rank in range(size)]
    finding = stall_of(ring)
    assert len(finding.ranks) == size
    assert len(finding.evidence) < 12


def test_a_listener_blames_no_idle_rank_while_others_communicate():
    world, long = range(3), {"silent_s": 4000.0, "quiet_s": 4000.0}
    busy = {"waits": False, "silent_s": 0.1, "quiet_s": 0.1}
    ranks = [([Op("recv", world, "recv")], long), ([], {"waits": False, **long}), ([], busy)]
    assert stall_of(ranks) is None


def test_a_metric_that_paired_with_gradients_is_found_after_its_rank_has_moved_on():
    epochs = ("for train.py:9",)
    step = Op("allreduce", range(3), shape="400", line=11, path=(*epochs, *LOOP))
    metric = Op("allreduce", range(3), shape="1", line=20, path=epochs)
    finding = stall_of([[step] * 7, [step] * 6 + [metric, step], [step] * 7])
    assert (finding.kind, finding.ranks, finding.certainty) == ("uneven_batches", (1,), "proven")
    assert "after 6 batches" in finding.summary


def test_first_shapes_that_differ_between_lines_prove_nothing():
    usual, other = (Op("allreduce", range(2), shape=str(n), line=n, path=LOOP) for n in (11, 12))
    assert stall_of([[usual] * 7, [usual] * 6 + [other]]) is None


def test_a_shape_that_aborts_an_innocent_rank_is_found_though_another_lags():
    step, _ = world_of(4)
    usual, odd = (Op("allreduce", range(4), shape=shape, line=12) for shape in ("4", "500"))
    aborted = {"stage": "exited", "status": -signal.SIGABRT, "waiting": True, "exited_s": 3.0}
    finding = stall_of([([step, usual], aborted), [step, usual], [step, odd], [step]])
    assert (finding.kind, finding.ranks) == ("collective_mismatch", (2,))
