import os
import subprocess
import sys
import time

from stallwatch._record import Record
from stallwatch_agent import mount
from stallwatch_agent.channel import Channel, RunState
from stallwatch_agent.sidecar.discovery import Discovery


def published(folder, **facts):
    record = Record()
    record.facts.update(facts)
    record.publish(str(folder))
    return record


def test_the_first_look_finds_the_ranks_in_a_container(tmp_path):
    """It is the only look, where the job is over before the sidecar has started."""
    command = Channel.create(str(tmp_path))
    command.write(RunState(run_pid=os.getpid(), pid=os.getppid(), status=0))
    command.close()
    inside = mount.beside(command.path) / "stallwatch-job"
    inside.mkdir(parents=True)
    published(inside, framework="mpi4py")
    discovery = Discovery(str(tmp_path))
    discovery.update(0.0)
    frameworks = [watched.facts.framework for watched in discovery.processes]
    for watched in [*discovery.processes, *discovery.commands]:
        discovery.drop(watched)
    assert frameworks == ["mpi4py"]


def test_a_rank_that_was_gone_at_the_first_look_is_as_old_as_its_record(tmp_path):
    """If it seemed newborn, the server would take it for a later job, and forget this one."""
    script = "import sys; from stallwatch._record import Record; Record().publish(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    gone_at = time.monotonic()
    discovery = Discovery(str(tmp_path))
    at_least_s = time.monotonic() - gone_at
    discovery.update(0.0)
    (rank,) = discovery.processes
    discovery.drop(rank)
    assert rank.exited_at is not None
    assert rank.age_s(0.0) > at_least_s
