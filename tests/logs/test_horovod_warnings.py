import pytest

from tests.logs.samples import (
    GRADIENTS,
    LOSS,
    NOISE,
    RANK_2_AT_FAULT,
    UNEVEN,
    blamed,
    explained,
    preamble,
    traceback,
    verdict,
    warning,
)

ALL_BUT_2 = {0: LOSS, 1: LOSS, 3: LOSS}


@pytest.mark.parametrize(
    "wording", ["ready", "missing", "missing as records", "stalled ranks", "missing ranks"]
)
def test_every_wording_gives_the_same_verdict(wording):
    finding = verdict(RANK_2_AT_FAULT[wording])
    assert (finding.kind, finding.ranks, finding.waiting) == ("uneven_batches", (2,), (0, 1, 3))
    assert finding.certainty == "likely"


def test_ready_ranks_are_the_innocent_ones():
    log = f"{preamble()}Stalled ops: loss [ready ranks: 0, 1, 2]\n"
    assert blamed(log) == ("blocked", (3,))
    assert blamed(log, world_size=6) == ("blocked", (3, 4, 5))


def test_a_first_warning_that_lists_everyone_else_points_to_the_unlisted_rank():
    assert blamed(warning(ALL_BUT_2)) == ("collective_mismatch", (2,))


def test_the_last_rank_is_suspected_though_the_log_never_names_it():
    assert verdict(warning({0: LOSS, 1: LOSS, 2: LOSS})).ranks == (3,)


@pytest.mark.parametrize(
    ("log", "world_size"),
    [
        pytest.param(warning(ALL_BUT_2), 64, id="they are few"),
        pytest.param("".join(warning(ALL_BUT_2, m) for m in range(3)), None, id="it lasts"),
        pytest.param(warning(dict.fromkeys(ALL_BUT_2, GRADIENTS)), None, id="nothing is cached"),
    ],
)
def test_the_listed_ranks_are_at_fault_when(log, world_size):
    assert blamed(log, world_size) == ("blocked", (0, 1, 3))


def test_with_two_ranks_the_one_that_left_the_loop_is_blamed():
    assert blamed(warning({0: GRADIENTS, 1: LOSS})) == ("uneven_batches", (0,))


@pytest.mark.parametrize(
    "metric", ["weighted_loss", "grad_norm", "bias", "kernel_time", "loss_weight", "class.weight"]
)
def test_a_metrics_name_changes_no_verdict(metric):
    for log in (warning(ALL_BUT_2), warning(UNEVEN), warning({0: GRADIENTS, 1: LOSS})):
        assert blamed(log.replace("allreduce.loss", f"allreduce.{metric}")) == blamed(log)


def test_ranks_may_be_slow_while_the_missing_set_shrinks():
    first, second = "val_top1 [missing ranks: 0, 3, 4]\n", "val_top1 [missing ranks: 0, 4]\n"
    assert blamed(first + second) == ("slow_phase", (0, 4))
    assert "rank 3 came" in verdict(first + second).summary
    assert verdict(first + second).stalled_s is None
    assert blamed(first + second * 3) == ("blocked", (0, 4))
    assert blamed(second + first) == ("blocked", (0, 3, 4))


def test_a_list_without_its_heading_needs_a_sign_that_it_is_horovods():
    assert blamed(f"{preamble()}\n3: [top1]\n") == ("blocked", (3,))
    assert blamed("3: [allreduce.top1]\n") == ("blocked", (3,))
    assert verdict("3: [top1]\n") is None


def test_a_tie_with_no_evidence_names_all():
    assert blamed(warning({0: "allreduce.a", 1: "allreduce.b"})) == ("collective_mismatch", (0, 1))


def test_a_rank_that_submitted_nothing_comes_before_a_disagreement():
    assert blamed(warning({0: "a", 1: "b", 2: "a, b", 3: "a"})) == ("blocked", (2,))


def test_a_cut_list_is_not_taken_for_a_whole_one():
    six = ", ".join(f"allreduce.block{n}.weight" for n in range(6)) + " ..."
    assert blamed(warning({0: LOSS, 1: LOSS, 2: six, 3: LOSS})) == ("uneven_batches", (2,))
    assert blamed(warning({1: LOSS, 2: six}), world_size=4) == ("blocked", (2,))


def test_a_scripts_own_output_is_not_an_entry():
    log = warning({1: GRADIENTS}) + "epoch 3: [loss]\n4: [0.25, 0.5]\n" + NOISE
    assert blamed(log) == ("blocked", (1,))


def test_history_follows_the_suspect_and_times_only_the_last_stall():
    log = warning({0: LOSS}) + NOISE + "".join(warning({3: LOSS}, m) for m in (30, 31, 32))
    history = explained(log).history
    assert [(m.finding.ranks, m.repeats, m.line) for m in history] == [((0,), 1, 2), ((3,), 3, 6)]
    assert history[-1].finding.stalled_s == 180


def test_the_same_warning_after_a_silence_is_another_stall():
    history = explained(warning({0: LOSS}) + warning({0: LOSS}, minute=45)).history
    assert [moment.finding.stalled_s for moment in history] == [60, 60]


def test_a_long_history_keeps_both_ends():
    explanation = explained("".join(warning({n: GRADIENTS}, n) for n in range(50)))
    suspects = [moment.finding.ranks[0] for moment in explanation.history]
    assert suspects == [0, 1, 2, *range(41, 50)]
    assert any("38 changes" in limit for limit in explanation.limits)


def test_a_log_that_goes_on_is_not_called_stalled():
    assert explained(warning(UNEVEN)).state == "stalled"
    assert explained(warning(UNEVEN) + NOISE * 500).state == "unknown"


def test_the_shutdown_error_does_not_replace_the_warning():
    error = "horovod.common.exceptions.HorovodInternalError: Horovod has been shut down."
    log = warning({"2!": GRADIENTS}) + traceback(0, 5, "step", error)
    assert explained(log).state == "failed"
    assert blamed(log) == ("blocked", (2,))


def test_a_warning_without_its_list_is_reported():
    explanation = explained(f"{preamble()}\nMissing ranks:\n2: [allred")
    assert not explanation.history
    assert "cut off" in explanation.limits[0]
    assert "cut off" in explained(preamble()).limits[0]
