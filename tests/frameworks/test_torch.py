import pytest

from tests.frameworks.probed import JOBS, ProbedJob, Seen, torch_ranks
from tests.support.tools import slow

WAITS = {
    "all_reduce": Seen("all_reduce"),
    "async_handle": Seen("all_reduce"),
    "future": Seen("all_reduce"),
    "coalesced": Seen("all_reduce"),
    "broadcast": Seen("broadcast", "root", 1),
    "reduce": Seen("reduce", "all", 0),
    "all_gather": Seen("all_gather"),
    "all_gather_into_tensor": Seen("all_gather"),
    "gather": Seen("gather", "root", 1),
    "scatter": Seen("scatter", "all", 0),
    "reduce_scatter": Seen("reduce_scatter"),
    "all_to_all": Seen("all_to_all"),
    "barrier": Seen("barrier"),
    "monitored_barrier": Seen("monitored_barrier", soft=True),
    "send": Seen("send", "send", 1),
    "recv_from_anyone": Seen("recv", "recv"),
    "batched_messages": Seen("recv", "recv", 1),
    "new_group": Seen("new_group", group="group 2"),
    "sub_group": Seen("barrier", group="group 2"),
    "functional_collective": Seen("all_reduce"),
    "ddp_constructor": Seen("all_gather"),
    "ddp_backward": Seen("all_reduce"),
    "ddp_rebuilds_buckets": Seen("broadcast", "none", 0),
    "ddp_buffers": Seen("broadcast", "none", 0),
    "ddp_comm_hook": Seen("all_reduce"),
    "ddp_static_graph": Seen("all_reduce"),
    "ddp_join": Seen("all_reduce"),
    "refused": Seen("barrier"),
}


def test_every_operation_is_seen_with_its_peer_and_line(tmp_path):
    with ProbedJob(tmp_path, torch_ranks("torch_waits.py")) as job:
        job.expect_waits(WAITS)
        job.finish()
        job.assert_level()
        assert [job.steps(rank) for rank in (0, 1)] == [1, 1]


@pytest.mark.parametrize("ending", ["exit", "destroy"])
def test_a_job_that_ends_right_after_a_collective_neither_aborts_nor_hangs(tmp_path, ending):
    with ProbedJob(tmp_path, torch_ranks("torch_teardown.py"), ending) as job:
        job.finish()
    assert "terminate called" not in job.output


def test_a_collective_of_autograds_own_thread_is_shown_at_backward(tmp_path):
    script = "torch_autograd_thread.py"
    line = (JOBS / script).read_text().splitlines().index("weight.sum().backward()") + 1
    with ProbedJob(tmp_path, torch_ranks(script)) as job:
        job.finish()
        ledger = job.ledger(0)
    (call,) = [call for call in ledger.calls if call.op == "all_reduce"]
    assert call.site.where == f"{script}:{line}"
    path = [ledger.lines[at] for at in ledger.paths[call.path]]
    assert [frame.source for frame in path if frame.user] == ["weight.sum().backward()"]
    assert "Tensor.backward" in [frame.function for frame in path]


def results(job):
    return sorted(line for line in job.output.splitlines() if line.startswith("result "))


def assert_seen_and_unchanged(folder, script, waits):
    with ProbedJob(folder / "watched", torch_ranks(script)) as job:
        job.expect_waits(waits)
        job.finish()
        job.assert_level()
    with ProbedJob(folder / "plain", torch_ranks(script), watched=False) as plain:
        for case in waits:
            plain.open_gate(case)
        plain.finish()
    assert results(job)
    assert results(job) == results(plain)


def test_the_compiler_makes_the_same_graphs_and_their_collectives_are_seen(tmp_path):
    waits = {
        "whole_graph": Seen("all_reduce"),
        "around_a_handle": Seen("all_reduce"),
        "training_step": Seen("broadcast", "none", 0),
    }
    assert_seen_and_unchanged(tmp_path, "torch_compiled.py", waits)


@slow
def test_lightning_accelerate_and_sharding_are_seen_and_train_the_same(tmp_path):
    waits = {
        "lightning_fit": Seen("barrier"),
        "accelerate_loop": Seen("all_reduce"),
        "fsdp": Seen("all_gather"),
        "fsdp2": Seen("all_gather"),
        "tensor_parallel": Seen("all_reduce"),
        "pipeline": Seen("send", "send", 1),
    }
    assert_seen_and_unchanged(tmp_path, "torch_libraries.py", waits)
