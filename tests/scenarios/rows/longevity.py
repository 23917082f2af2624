"""Jobs that outgrow the record's tables, or do what the probe does not see."""

from functools import partial

from tests.scenarios.scenario import Scenario, everyone

MISMATCH = {"kind": "collective_mismatch", "certainty": "proven"}
KILLS = ("--stall-after", "3", "--busy-after", "4", "--act-after", "3", "--on-stall", "kill")


def many(name, *steps, **answer):
    answer = {"frameworks": ("mpi4py",), "sizes": (2,), "fixed_culprit": 1, **answer}
    return Scenario(name, "many.py", steps, **answer)


def is_all_watched(job, draw):
    job.page()
    assert job.wait_for(job.document, "a document")["job"]["not_watched"] == []


def has_only_its_own_ranks(job, draw):
    job.page()
    assert "of 3 ranks" not in job.stderr


outgrows = partial(many, act=is_all_watched, blamed=everyone)

SCENARIOS = [
    outgrows("a_tag_for_each_step", "tags", "then_no_message", line="receive", **MISMATCH),
    outgrows(
        "many_communicators_reloads_and_sites",
        *("communicators", "reloads", "sites", "then_other_collectives"),
        line="barrier",
        **MISMATCH,
    ),
    many("many_loaders", "loaders", "then_a_short_shard", kind="uneven_batches", line="shard"),
    outgrows(
        "many_threads",
        *("threads", "then_other_collectives"),
        kind="collective_mismatch",
        certainty="likely",
    ),
    outgrows(
        "intercommunicator_deadlock", "then_other_collectives_across", line="across", **MISMATCH
    ),
    many("loop_on_an_intercommunicator", "intercommunicator", options=KILLS),
    many("loop_with_a_spawned_worker", "spawned_worker", options=KILLS),
    outgrows(
        "deadlock_after_spawning",
        *("workers_that_start_slowly", "then_other_collectives"),
        act=has_only_its_own_ranks,
        line="barrier",
        **MISMATCH,
    ),
    many("loop_of_fences", "one_sided", options=KILLS),
    many("hook_is_off", "broken_hook", options=KILLS),
    many(
        "hook_is_off_and_nothing_runs",
        *("broken_hook", "then_a_lock"),
        kind="blocked",
        blamed=everyone,
        line="lock",
    ),
]
