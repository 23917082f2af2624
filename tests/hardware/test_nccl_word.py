"""Programs in C, of which only NCCL's plugin and RAS tell."""

import re
import socket
import sys

import pytest

from stallwatch import _nccl
from stallwatch_agent.nccl import ras
from stallwatch_agent.wire.nccl import RasRank
from tests.support import jobs
from tests.support.hardware import WITH_PLUGIN, Gpus, Ras, nccl_program, under_mpiexec

QUICK = (*WITH_PLUGIN, "--stall-after", "2", "--busy-after", "120")
FAULTS = {
    "sleeps": ("blocked", [1], "unknown", r"never called NCCL all_reduce \(collective 21"),
    "leaves": ("rank_failed", [1], "code", "exited with status 0"),
    "crashes": ("rank_failed", [1], "unknown", "exited with status 3"),
    "other_size": ("collective_mismatch", [1], "code", "16,384 bytes"),
    "other_order": ("collective_mismatch", [0, 1, 2], "code", "different operations"),
    "never_sends": ("blocked", [1], "unknown", "never called NCCL"),
    "never_starts": ("gpu_fault", [1], "unknown", "has not started"),
    "dead_link": ("transport_stall", [1, 2], "machine", "has not reached rank 2"),
    "freezes": ("transport_stall", [], "unknown", "started on every rank"),
}


def text_of(page):
    return "\n".join(
        [page["summary"], page["advice"], *(each["what"] for each in page["evidence"])]
    )


@pytest.mark.parametrize(("turn", "fault"), list(enumerate(FAULTS)))
def test_a_fault_is_named(turn, fault, tmp_path):
    *answer, words = FAULTS[fault]
    variables = {"PROFILER_VERSION": 4 + turn % 2}
    with jobs.Job(tmp_path, under_mpiexec(fault), QUICK, variables) as job:
        page = job.page()
        assert [page["kind"], page["ranks"], page["fault_in"]] == answer, text_of(page)
        assert re.search(words, text_of(page)), text_of(page)
        assert "failed to diagnose" not in job.stderr


@pytest.mark.parametrize("fault", ["none", "long_queue"])
def test_a_healthy_program_pages_nobody_and_leaves_nothing(fault, tmp_path):
    with jobs.Job(tmp_path, under_mpiexec(fault), (*QUICK, "--on-stall", "kill")) as job:
        assert job.finish() == 0, job.story()
        assert not job.pages()
        summary = job.document()["job"]
        assert (summary["state"], summary["watched"]) == ("finished", 3)
        assert summary["frameworks"] == ["nccl"]
        assert not job.shared_folders()


def test_ranks_that_wait_for_a_stopped_one_are_paged_for(tmp_path):
    with jobs.Job(tmp_path, under_mpiexec("none"), QUICK, {"HOLD": 1}) as job:
        job.await_output("watching 3 of 3 ranks (nccl)")
        next(each for each in job.processes_running("none") if each.cmdline()[1] == "1").suspend()
        page = job.page("rank_stopped")
        assert (page["ranks"], page["waiting"]) == ([1], [0, 2])


def test_without_a_launcher_nccl_numbers_the_ranks(tmp_path):
    line = f"for rank in 2 0 1; do {nccl_program()} $rank 3 other_size & done; wait"
    with jobs.Job(tmp_path, ["sh", "-c", line], QUICK) as job:
        assert job.page("collective_mismatch")["ranks"] == [1]


def test_a_gpu_that_is_idle_with_work_to_do_pages_long_before_stall_after(tmp_path):
    gpus = Gpus(tmp_path)
    gpus.set(1, utilization=0)
    options = *WITH_PLUGIN, "--stall-after", "600"
    with jobs.Job(tmp_path, under_mpiexec("never_starts"), options, gpus.variables) as job:
        page = job.page()
        assert (page["kind"], page["ranks"]) == ("gpu_fault", [1])
        assert re.match(r"GPU 1 of \S+ has not started .* no kernel at all", page["summary"])


@pytest.mark.parametrize(
    ("options", "own", "given"),
    [((), "", ""), (("--nccl-plugin", "off"), "", ""), (WITH_PLUGIN, "theirs", "theirs")],
)
def test_the_plugin_is_given_only_when_asked_for_and_free(options, own, given, tmp_path):
    command = [sys.executable, "-c", "import os; print(os.getenv('NCCL_PROFILER_PLUGIN', ''))"]
    with jobs.Job(tmp_path, command, options, {"NCCL_PROFILER_PLUGIN": own} if own else {}) as job:
        assert (job.finish(), job.stdout.strip()) == (0, given)
        assert ("already has the profiler plugin theirs" in job.stderr) == bool(own)


def test_ras_names_the_rank_that_does_not_answer_at_the_jobs_own_address(tmp_path):
    gpus, variables = Gpus(tmp_path), {"STALLWATCH_JOB_ID": tmp_path.name}
    host, port = _nccl.ras_address(variables).split(":")
    assert host != _nccl.ras_address({"STALLWATCH_JOB_ID": "another"}).split(":")[0]
    options = *WITH_PLUGIN, "--stall-after", "12"
    with Ras(gpus.pids, (host, int(port))) as server:
        server.states = {1: "unresponsive", 2: "error"}
        with jobs.Job(
            tmp_path, under_mpiexec("freezes"), options, variables | gpus.variables
        ) as job:
            job.wait_for(lambda: any(each["ranks"] == [1] for each in job.pages()), "rank 1")
            assert "RAS finds rank 1 not answering" in job.pages()[-1]["summary"]
            ranks = job.processes_running("freezes")
            assert {each.environ()["NCCL_RAS_ADDR"] for each in ranks} == {server.address}


def test_the_client_of_ras():
    with Ras(lambda: [40, 41, 42, 43]) as server:
        assert ras.ask(server.address, {40}) == ()
        server.states, server.to_ignore = {1: "error", 2: "joining", 3: "dead"}, 1
        assert ras.ask(server.address, {40}) == tuple(
            RasRank(state, rank, 4, "10.1.0.7", 40 + rank)
            for rank, state in {3: "dead", 2: "joining", 1: "failed"}.items()
        )
        with pytest.raises(ras.NoAnswer, match="another job"):
            ras.ask(server.address, {7})
        server.has_json = False
        with pytest.raises(ras.NoAnswer, match=r"only from NCCL 2\.28\.7"):
            ras.ask(server.address, {40})
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unused.getsockname()[1]}", "nonsense", "localhost:x"):
            with pytest.raises(ras.NoAnswer):
                ras.ask(address, {40})
