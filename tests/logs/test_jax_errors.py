import pytest

from tests.logs.samples import TASK, blamed, jax_barrier, verdict

UNHEALTHY = "UNAVAILABLE: The following tasks are unhealthy (stopped sending heartbeats):\n"
CONNECT = jax_barrier("PjRT_Client_Connect", TASK.format(5) + TASK.format(1))


@pytest.mark.parametrize(
    ("log", "kind", "ranks"),
    [
        (CONNECT, "startup_stall", (1, 5)),
        (CONNECT.replace("\n", " "), "startup_stall", (1, 5)),
        (
            jax_barrier("[Init]Wait_for_all_tasks_to_register::0", "3\n", "3/4"),
            "startup_stall",
            (3,),
        ),
        ("RPC: /xla.coordination.CoordinationService/RegisterTask\n", "startup_stall", ()),
        (
            "GetKeyValue() timed out with key: cuda:local_topology/cuda/2 and duration: 2m\n",
            "startup_stall",
            (2,),
        ),
        (jax_barrier("save.v2::0", TASK.format(3), "3/4") * 3, "blocked", (3,)),
        (jax_barrier("save::0", "1\n3\n", "2/4").replace("\n", " "), "blocked", (1, 3)),
        (jax_barrier("Shutdown::81::0", "2\n", "3/4"), "blocked", (2,)),
        (jax_barrier("Shutdown::81::0", "1\n2\n3\n", "1/4"), "rank_failed", (0,)),
        (
            jax_barrier("step::0", "1\n", "2/3") + jax_barrier("save::0", "0\n2\n", "1/3"),
            "collective_mismatch",
            (1,),
        ),
        (UNHEALTHY + "1\nThe tasks have crashed.\n7\n", "rank_failed", (1,)),
        (f"UNAVAILABLE: Task {TASK.format(4).strip()} heartbeat timeout.\n", "rank_failed", (4,)),
        ("Either the leader task was preempted/died/restarted unexpectedly\n", "rank_failed", (0,)),
    ],
)
def test_the_tasks_that_jax_names(log, kind, ranks):
    assert blamed(log) == (kind, ranks)


def test_a_list_that_jax_has_cut_is_not_taken_for_all():
    assert "like 30 more" in verdict(jax_barrier("save::0", "1\n2\n", "32/64")).summary


@pytest.mark.parametrize("cause", ["async NCCL error", "error: INTERNAL: NCCL operation failed"])
def test_a_communicator_that_xla_aborts_has_lost_a_peer(cause):
    nccl_says = "remote process exited or there was a network error"
    line = f"Aborting communicator: 0x10 due to {cause}: {nccl_says}\n"
    assert blamed("".join(f"{rank}: {line}" for rank in (0, 1, 3))) == ("rank_failed", (2,))
    untagged = verdict(line)
    assert untagged.ranks == ()
    assert "the network failed" in untagged.summary
