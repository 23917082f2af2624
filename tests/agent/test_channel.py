"""The channel between ``run`` and its sidecar."""

import contextlib
import os
from pathlib import Path

import pytest

from stallwatch_agent.channel import Channel, RunState, SidecarState


@pytest.fixture
def ends(tmp_path):
    with (
        contextlib.closing(Channel.create(str(tmp_path))) as run,
        contextlib.closing(Channel(run.path)) as sidecar,
    ):
        yield run, sidecar


def test_each_side_reads_the_latest_state_of_the_other(ends):
    run, sidecar = ends
    assert os.stat(run.path).st_mode & 0o777 == 0o600
    assert run.read(SidecarState()) == SidecarState()
    run.write(RunState(pid=7, launch="\0" * 256))
    sidecar.write(SidecarState(action="kill", status=124))
    os.unlink(run.path)
    assert len(sidecar.read(RunState()).launch) == 256
    run.write(RunState(pid=7, status=-9))
    assert sidecar.read(RunState()) == RunState(pid=7, status=-9)
    assert run.read(SidecarState()) == SidecarState(action="kill", status=124)


def test_a_state_that_is_half_written_or_out_of_bounds_is_not_believed(ends):
    run, sidecar = ends
    earlier, file = RunState(pid=7, output_steps=199), Path(run.path)
    run.write(RunState(pid=7, output_steps=200))
    file.write_bytes(file.read_bytes().replace(b":200", b":299"))
    assert sidecar.read(earlier) is earlier
    run.write(RunState(pid=-1))
    assert sidecar.read(earlier) is earlier
