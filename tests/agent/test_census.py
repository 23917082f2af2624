import os

from stallwatch._record import Record
from stallwatch_agent import mount
from stallwatch_agent.sidecar.census import Census


def published(folder, **facts):
    record = Record()
    record.facts.update(facts)
    record.publish(str(folder))
    return record


def test_the_first_look_finds_the_ranks_in_a_container(tmp_path):
    """It is the only look, where the job is over before the sidecar has started."""
    command = published(tmp_path, command={"pid": os.getppid(), "status": 0})
    inside = mount.beside(command.path) / "stallwatch-job"
    inside.mkdir(parents=True)
    published(inside, framework="mpi4py")
    census = Census(str(tmp_path))
    census.update(0.0)
    frameworks = [watched.facts.framework for watched in census.processes]
    for watched in [*census.processes, *census.commands]:
        census.drop(watched)
    assert frameworks == ["mpi4py"]
