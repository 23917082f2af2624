"""A GPU that is stuck looks like one with a long queue, which must not be ended."""

from dataclasses import replace

import msgspec
import pytest

from stallwatch_server.diagnosis.model import Options
from stallwatch_server.diagnosis.policy.orders import end_order
from tests.replay import recordings


@pytest.mark.parametrize("name", ["gpu_kernel_hangs_item", "gpu_kernel_hangs_before_a_sync_item"])
@pytest.mark.parametrize(
    ("act_after", "lasted_s", "is_ended"),
    [(None, 1799, False), (None, 1800, True), (400, 400, True)],
)
def test_it_is_ended_only_after_busy_after(name, act_after, lasted_s, is_ended):
    played = recordings.play(f"{name}-torch-simulated")
    job, stall = next((job, d.stall) for job, d in played if d.stall and d.stall.severity == "page")
    chosen = msgspec.structs.replace(job.info.options, on_stall="kill", act_after=act_after)
    job = replace(job, info=msgspec.structs.replace(job.info, options=chosen))
    stall = replace(stall, stalled_s=lasted_s, lasted_s=lasted_s)
    assert bool(end_order(job, stall, "incident", Options(), 60)) == is_ended
