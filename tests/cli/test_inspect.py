"""``stallwatch inspect`` on jobs that were started without stallwatch."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from stallwatch_agent.process import procfs
from stallwatch_agent.process.discovery import NotInspectable, find_ranks, is_same_process
from stallwatch_agent.process.tree import descendants
from tests.support import observing
from tests.support.tools import STALLWATCH, need_root, program, slow, wait_for

stage = observing.stage

MPI_PRELUDE = """\
import os, time
from mpi4py import MPI
comm = MPI.COMM_WORLD
rank = comm.rank
open(f"ready{rank}", "w")
"""


def inspect(*arguments, prefix=()):
    command = [*prefix, STALLWATCH, "inspect", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def diagnosis(*pids, prefix=()):
    result = inspect("--json", *pids, prefix=prefix)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def incident(*pids):
    (found,) = diagnosis(*pids)["incidents"]
    assert found["certainty"] == "likely"
    return found


def wait_until_ready(stage, ranks):
    wait_for(lambda: len(list(stage.folder.glob("ready*"))) == ranks, "the ranks to start")


def mpi_job(stage, body, *wrapper, ranks=3):
    stage.write("job.py", MPI_PRELUDE + textwrap.dedent(body))
    environment = {**os.environ, "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1"}
    command = wrapper or (sys.executable, "job.py")
    job = stage.start(program("mpiexec"), "-n", str(ranks), *command, env=environment)
    wait_until_ready(stage, ranks)
    return job


def test_finds_the_ranks_under_a_launcher_and_the_one_that_is_blocked(stage):
    body = """
        if rank == 1:
            time.sleep(999)  # asleep
        comm.allreduce(1)  # reduce
    """
    job = mpi_job(stage, body, "sh", "-c", f"{sys.executable} job.py --key=hunter2; true")
    saved = stage.folder / "saved.json"
    result = inspect("--save", saved, job.pid)
    (found,) = json.loads(saved.read_text())["incidents"]
    assert (found["kind"], found["ranks"], found["waiting"]) == ("blocked", [1], [0, 2])
    assert [line["where"] for line in found["evidence"]] == [
        stage.line("asleep"),
        stage.line("reduce"),
    ]
    assert "Rank 1 is blocked on a sleep. Ranks 0,2 wait for it." in result.stdout
    assert "hunter2" not in result.stdout + saved.read_text()
    assert {procfs.stat(pid).state for pid in descendants(job.pid)} <= set("RSD")


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (
            """
            for batch in range(3 if rank == 2 else 4):
                comm.allreduce(1)
            comm.barrier()
            """,
            "uneven_batches",
        ),
        (
            """
            if rank == 2:
                comm.barrier()
            comm.allreduce(1)
            """,
            "collective_mismatch",
        ),
        (
            """
            assert rank != 2
            comm.allreduce(1)
            """,
            "rank_failed",
        ),
    ],
    ids=lambda value: value if "\n" not in value else "",
)
def test_tells_from_the_lines_how_ranks_parted(stage, body, kind):
    found = incident(mpi_job(stage, body).pid)
    assert (found["kind"], found["ranks"], found["waiting"]) == (kind, [2], [0, 1])


def test_a_rank_that_works_while_others_wait_is_only_a_notice(stage):
    found = incident(
        mpi_job(stage, "while rank == 0: sum(range(999))\ncomm.barrier()", ranks=2).pid
    )
    assert (found["kind"], found["severity"], found["ranks"]) == ("slow_phase", "notice", [0])


def test_a_job_that_advances_has_no_stall(stage):
    body = """
        while True:
            time.sleep(0.05 * rank)
            print(comm.allreduce(1), flush=True)
    """
    document = diagnosis(mpi_job(stage, body, ranks=2).pid)
    assert (document["job"]["state"], document["incidents"]) == ("running", [])


def test_a_stopped_rank_is_named_and_left_stopped(stage):
    body = """
        if rank == 1:
            os.kill(os.getpid(), 19)
        comm.barrier()
    """
    found = incident(mpi_job(stage, body, ranks=2).pid)
    assert (found["kind"], found["ranks"]) == ("rank_stopped", [1])
    assert procfs.stat(found["evidence"][0]["pid"]).state == "T"


@slow
def test_torch_ranks_that_were_spawned_with_no_launcher(stage):
    script = """
        import torch, torch.distributed as dist
        def train(rank):
            dist.init_process_group("gloo", "file://" + STORE, rank=rank, world_size=2)
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            for batch in range(4 - rank):  # loop
                loss = model(torch.ones(2)).sum()
                if batch == 2:
                    open(f"ready{rank}", "w")
                loss.backward()  # backward
            dist.barrier()  # barrier
        STORE = __file__ + ".store"
        if __name__ == "__main__":
            torch.multiprocessing.spawn(train, nprocs=2)
    """
    job = stage.python(script, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    wait_until_ready(stage, 2)
    found = incident(job.pid)
    assert (found["kind"], found["ranks"]) == ("uneven_batches", [1])
    lines = [line["where"] for line in found["evidence"]]
    assert lines == [stage.line("barrier"), stage.line("backward"), stage.line("loop")]


def test_a_loop_that_can_be_broken_off_is_not_said_to_lack_batches(stage):
    body = """
        for batch in range(4):
            if rank == 2 and batch == 3:
                break
            comm.allreduce(1)
        comm.barrier()
    """
    found = incident(mpi_job(stage, body).pid)
    assert (found["kind"], found["ranks"]) == ("collective_mismatch", [2])


@pytest.mark.parametrize(
    ("fault", "kind"), [("time.sleep(999)", "blocked"), ("comm.barrier()", "collective_mismatch")]
)
def test_a_training_loop_in_a_thread(stage, fault, kind):
    body = f"""
        import threading
        def train():
            if rank == 1:
                {fault}  # fault
            comm.allreduce(1)
        threading.Thread(target=train).start()
    """
    found = incident(mpi_job(stage, body).pid)
    assert (found["kind"], found["ranks"]) == (kind, [1])
    assert stage.line("fault") in [line["where"] for line in found["evidence"]]


@slow
def test_lightning_whose_first_rank_has_started_the_other(stage):
    script = """
        import lightning, torch
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(2, 2)
            def training_step(self, batch):
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
            def on_train_epoch_end(self):
                open(f"ready{self.global_rank}", "w")
                if self.trainer.is_global_zero:  # guard
                    self.trainer.save_checkpoint("model.ckpt")
        trainer = lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", logger=False, enable_checkpointing=False
        )
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(4, 2)))
    """
    job = stage.python(script, env={**os.environ, "GLOO_SOCKET_IFNAME": "lo"})
    wait_until_ready(stage, 2)
    ranks = find_ranks([job.pid])
    assert [(rank.rank, rank.world_size) for rank in ranks] == [(0, 2), (1, 2)]
    assert find_ranks([ranks[1].pid]) == find_ranks([ranks[1].pid, job.pid]) == ranks
    found = incident(job.pid)
    assert (found["kind"], found["ranks"]) == ("collective_mismatch", [0])
    assert stage.line("guard") in found["summary"]
    assert "save_checkpoint" in found["advice"]


def test_a_finished_script_that_does_not_exit(stage):
    job = stage.python("""
        import threading, time
        def keep_alive():
            open("ready", "w")
            time.sleep(999)  # here
        threading.Thread(target=keep_alive).start()
    """)
    wait_until_ready(stage, 1)
    found = incident(job.pid)
    assert (found["kind"], found["evidence"][0]["where"]) == ("exit_hang", stage.line("here"))


def test_says_what_it_could_not_see_where_tracing_is_forbidden(stage):
    need_root()
    job = stage.python("open('ready', 'w')\ninput()")
    wait_until_ready(stage, 1)
    document = diagnosis(job.pid, prefix=[program("setpriv"), "--bounding-set=-sys_ptrace"])
    (found,) = document["incidents"]
    assert found["kind"] == "blocked"
    assert any("not permitted" in line["what"] for line in found["evidence"])
    assert any("sudo" in note for note in document["job"]["not_watched"])


def refusal(*arguments, prefix=()):
    result = inspect(*arguments, prefix=prefix)
    assert (result.returncode, result.stdout) == (2, "")
    assert "Traceback" not in result.stderr
    return result.stderr


def test_a_pid_that_is_gone_or_is_no_pid(stage):
    job = stage.start("sleep", "999")
    job.send_signal(signal.SIGKILL)
    wait_for(lambda: procfs.stat(job.pid).state == "Z", "the process to end")
    assert "has ended" in refusal(job.pid)
    job.wait()
    assert f"there is no process {job.pid}" in refusal(job.pid)
    assert "integer" in refusal("train.py")
    assert "Invalid value" in refusal("0")


def test_ranks_of_two_jobs(stage):
    environment = {**os.environ, "RANK": "0", "WORLD_SIZE": "2"}
    jobs = [stage.start("sleep", "999", env=environment) for _ in range(2)]
    assert "different jobs" in refusal(*(job.pid for job in jobs))


def test_a_process_of_another_user(stage, monkeypatch):
    job = stage.start("sleep", "999")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(NotInspectable, match="belongs to another user"):
        find_ranks([job.pid])


def test_a_reused_pid_is_not_taken_for_the_process(stage):
    (rank,) = find_ranks([stage.start("sleep", "999").pid])
    assert is_same_process(rank)
    assert not is_same_process(rank._replace(started=rank.started - 1))
