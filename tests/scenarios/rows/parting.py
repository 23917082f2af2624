"""Divergences whose guilty line is not the one at which the ranks wait."""

from functools import partial

from tests.scenarios.scenario import Scenario

AT_THE_MOMENT = r"parted after step \d+, in "


def parting(name, function, *mentions, **fields):
    row = partial(Scenario, name, "parting.py", (function,), "collective_mismatch")
    return row(mentions=mentions, sizes=(3, 2, 4, 5, 6, 8), **fields)


SCENARIOS = [
    parting(
        "extra_collective_pairs_silently",
        "pairs_silently",
        "in pairs_silently",
        r"took `if step == MOMENT and rank == CULPRIT:`",
        line="silently",
    ),
    parting("usual_collective_pairs_silently", "saves_once_more", line="once more", in_ci=False),
    parting("stops_early", "stops_early", r"\A(?!.*data).*left the loop", "together", line="stop"),
    parting(
        "skips_a_batch_without_a_loader",
        "skips_a_batch",
        "skip.* together|together.* skip",
        line="skip",
    ),
    parting(
        "catches_an_error", "catches_an_error", "ZeroDivisionError", line="except", in_ci=False
    ),
    parting(
        "returns_before_the_collective",
        "returns_early",
        AT_THE_MOMENT + "save",
        r"password == '\*\*\*'",
        r"(?s)\A(?!.*hunter2)",
        line="return",
    ),
    parting(
        "guard_with_another_size",
        "guard_with_another_size",
        r"(?s)\A(?!.*differs)",
        line="size",
        in_ci=False,
    ),
    parting("guard_after_a_line_for_each", "guard_after_a_line_for_each", line="best", in_ci=False),
    parting("parts_in_a_thread", "trains_in_a_thread", line="best", certainty="proven"),
    parting(
        "loop_that_is_not_over_batches",
        "goes_through_other_cases",
        r"(?s)\A(?!.*(data|batch)).*stayed in `for _case in",
        in_ci=False,
    ),
]
