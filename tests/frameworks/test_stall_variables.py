"""Horovod's own thresholds are stallwatch's defaults."""

import pytest

from stallwatch_agent.sidecar.settings import read_settings

CHECK, SHUTDOWN = "HOROVOD_STALL_CHECK_TIME_SECONDS", "HOROVOD_STALL_SHUTDOWN_TIME_SECONDS"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, (None, "notify", 0)),
        ({CHECK: "20"}, (20, "notify", 0)),
        ({CHECK: "20", SHUTDOWN: "90"}, (20, "kill", 90)),
        ({CHECK: "20", SHUTDOWN: "10"}, (20, "notify", 0)),
        ({SHUTDOWN: "0"}, (None, "notify", 0)),
        ({CHECK: "soon"}, (None, "notify", 0)),
        ({CHECK: "20", "STALLWATCH_STALL_AFTER": "5m"}, (300, "notify", 0)),
        ({SHUTDOWN: "90", "STALLWATCH_ON_STALL": "notify"}, (None, "notify", 0)),
    ],
)
def test_options(variables, expected):
    options = read_settings({"STALLWATCH_JOB_ID": "job", **variables}).job.options
    assert (options.stall_after, options.on_stall, options.end_after) == expected
