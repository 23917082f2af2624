"""Recorded jobs with what their nodes' hardware might have said, and whose fault each is."""

from datetime import UTC, datetime, timedelta

import msgspec
import pytest

from stallwatch_agent.wire.evidence import SourceEvidence
from stallwatch_agent.wire.hardware import Driver, Gpu, GpuError, Port, Tally
from stallwatch_server.diagnosis.model import Options
from stallwatch_server.document.model import Incident, JobSummary
from stallwatch_server.incidents.describe import incident_from
from stallwatch_server.incidents.offenders import UsersPage, rank_offenders
from stallwatch_server.paging.receivers.webhook import WebhookReceiver
from stallwatch_server.paging.routing import choose_receivers
from tests.replay import recordings
from tests.support.diagnosing import diagnose

NOW = datetime(2026, 1, 1, tzinfo=UTC)


def at_its_verdict(name):
    """The job when it last had a finding, with that finding."""
    return [(job, each.findings[0]) for job, each in recordings.play(name) if each.findings][-1]


def judged_with(job, **evidence):
    """``evidence`` gives each source's answer for a node and its ranks."""
    for node in job.nodes:
        ranks = [rank for rank in job.ranks.values() if rank.node is node]
        node.evidence = {name: answer(node, ranks) for name, answer in evidence.items()}
    now = max(node.seen_at for node in job.nodes)
    return diagnose(job, now, Options().chosen_by(job.info.options))


def on_rank(number, driver=None, **state):
    def answer(node, ranks):
        gpus = (
            Gpu(
                index=r.number,
                uuid=f"GPU-{r.number}",
                pids=(r.report.pid,),
                **(state if r.number == number else {}),
            )
            for r in ranks
        )
        return SourceEvidence(gpus=tuple(gpus), driver=driver)

    return answer


def port_on(host, **state):
    return lambda node, _: SourceEvidence(
        ports=(Port(name="ib0", **(state if host in (None, node.host) else {})),)
    )


@pytest.mark.parametrize(
    ("name", "fault_in"),
    [
        ("fewer_batches_then_barrier-torch", "data"),
        ("other_order-torch", "code"),
        ("raises-torch", "code"),
        ("waits_for_a_lock-torch", "code"),
        ("is_killed-torch", "unknown"),
        ("gpu_kernel_hangs_item-torch-simulated", "unknown"),
        ("packets_are_dropped-torch", "machine"),
        ("node_dies-torch", "machine"),
    ],
)
def test_whose_fault_it_is(name, fault_in):
    pages = (f for _, each in recordings.play(name) for f in each.findings if f.severity == "page")
    assert next(pages).fault_in == fault_in


@pytest.mark.parametrize(
    ("error", "message", "fault_in"),
    [
        ("RuntimeError", "CUDA error: uncorrectable ECC error encountered", "unknown"),
        ("RuntimeError", "CUDA error: device-side assert triggered", "code"),
        ("OutOfMemoryError", "CUDA out of memory. Tried to allocate 2 GiB", "code"),
        ("OSError", "[Errno 116] Stale file handle", "unknown"),
        ("FileNotFoundError", "[Errno 2] No such file or directory", "code"),
    ],
)
def test_an_exception_that_a_machine_may_cause_is_not_put_down_to_code(error, message, fault_in):
    job, _ = at_its_verdict("raises-torch")
    report = job.ranks[1].report
    failure = msgspec.structs.replace(report.failure, type=error, message=message)
    job.ranks[1].report = msgspec.structs.replace(report, failure=failure)
    assert judged_with(job).stall.fault_in == fault_in


@pytest.mark.parametrize(
    ("error", "kind", "fault_in"),
    [
        (GpuError("xid", 119), "gpu_fault", "machine"),
        (GpuError("link_down", 2), "gpu_fault", "machine"),
        (GpuError("xid", 13), "gpu_fault", "code"),
        (GpuError("xid", 63), "transport_stall", "unknown"),
        (GpuError("of a later version"), "transport_stall", "unknown"),
        (GpuError("xid", 119, age_s=3600), "transport_stall", "unknown"),
        (GpuError("remap_pending", was_there=True), "transport_stall", "unknown"),
    ],
)
def test_only_a_grave_and_timely_error_explains_a_hung_gpu(error, kind, fault_in):
    job, _ = at_its_verdict("gpu_kernel_hangs_item-torch-simulated")
    stall = judged_with(job, gpus=on_rank(1, errors=(error,))).stall
    assert (stall.kind, stall.fault_in) == (kind, fault_in)
    assert stall.ranks == ((1,) if kind == "gpu_fault" else ())


def test_a_deadlock_of_the_code_and_a_failed_gpu_are_two_findings():
    job, before = at_its_verdict("gpu_short_shard_item-torch-simulated")
    stall, other = judged_with(job, gpus=on_rank(0, errors=(GpuError("xid", 64),))).findings[:2]
    assert (stall.kind, stall.ranks) == (before.kind, before.ranks)
    assert (other.kind, other.severity, other.ranks) == ("gpu_fault", "page", (0,))


def test_a_slow_driver_is_not_blamed_for_a_rank_that_sleeps():
    job, before = at_its_verdict("gpu_sleeps_nowhere-torch-simulated")
    assert judged_with(job, gpus=on_rank(0, Driver(30, "GPU-0"))).stall.kind == before.kind


def test_throttling_explains_a_straggler():
    job, before = at_its_verdict("slow_machine-torch")
    assert (before.kind, before.fault_in) == ("straggler", "unknown")
    hot = {"throttled": 1.0, "throttled_by": 0x40, "celsius": 91}
    (found,) = judged_with(job, gpus=on_rank(before.ranks[0], **hot)).findings
    assert (found.ranks, found.fault_in) == (before.ranks, "machine")
    assert found.summary.endswith("is throttled by heat, at 91 °C.")


@pytest.mark.parametrize(("slowed_by", "severity"), [(1.0, None), (1.25, "notice"), (2, "page")])
def test_a_throttled_gpu_is_a_straggler_once_the_whole_job_has_slowed(slowed_by, severity):
    played = recordings.play("gpu_long_queue_item-torch-simulated")
    job = next(job for job, each in played if each.state == "running" and len(job.ranks) == 2)
    for rank in job.ranks.values():
        rank.report = msgspec.structs.replace(rank.report, step_s=1.0, current_step_s=slowed_by)
    found = judged_with(job, gpus=on_rank(1, throttled=0.9, throttled_by=0x80)).findings
    expected = [("straggler", (1,), severity)] if severity else []
    assert [(each.kind, each.ranks, each.severity) for each in found] == expected


@pytest.mark.parametrize(
    ("state", "words", "is_blamed"),
    [
        ({"flaps": Tally(2, 1)}, "went down 2 times", True),
        ({"errors": Tally(40, 1)}, "40 errors", True),
        ({"retries": Tally(7, 1)}, "7 packets", False),
        ({"is_down": True, "flaps": Tally(1, 3600)}, "", False),
    ],
)
def test_a_port_is_blamed_for_its_own_link_alone(state, words, is_blamed):
    job, _ = at_its_verdict("packets_are_dropped-torch")
    stall = judged_with(job, fabric=port_on("node-b", **state)).stall
    assert {job.ranks[n].node.host for n in stall.ranks} == ({"node-b"} if is_blamed else set())
    said = [line.what for line in stall.evidence if "ib0" in line.what]
    assert len(said) == bool(words) and words in "".join(said)


def test_bytes_that_flow_on_every_node_hold_the_page_back():
    job, _ = at_its_verdict("packets_are_dropped-torch")
    assert judged_with(job, fabric=port_on("node-b", bytes_per_s=10**9)).stall.severity == "page"
    stall = judged_with(job, fabric=port_on(None, bytes_per_s=10**9)).stall
    assert (stall.severity, stall.fault_in) == ("notice", "unknown")


@pytest.mark.parametrize(
    ("kind", "fault_in", "audiences"),
    [
        ("gpu_fault", "machine", ["operators"]),
        ("gpu_fault", "code", ["owner"]),
        ("gpu_fault", "unknown", ["owner", "operators"]),
        ("straggler", "data", ["owner"]),
        ("blocked", "unknown", ["owner"]),
    ],
)
def test_routing_follows_the_fault(kind, fault_in, audiences):
    job, finding = at_its_verdict("raises-torch")
    incident = incident_from(finding, job, NOW).model_copy(
        update={"kind": kind, "fault_in": fault_in}
    )
    receivers = {
        name: WebhookReceiver(url="http://127.0.0.1:1", audience=name)
        for name in ("owner", "operators")
    }
    summary = JobSummary(id="a", name="a", state="stalled", world_size=1, watched=1)
    assert choose_receivers(receivers, summary, incident, False) == audiences


def test_an_incident_that_was_stored_without_a_fault_has_that_of_its_kind():
    job, finding = at_its_verdict("node_dies-torch")
    stored = incident_from(finding, job, NOW).model_dump_json(exclude={"fault_in"})
    assert Incident.model_validate_json(stored).fault_in == "machine"


def pages_on(host, count, fault_in="machine", gap=timedelta(days=1), user="alice"):
    return [
        UsersPage(f"{host}{n}", user, f"job-{n}", "gpu_fault", fault_in, [host], NOW + n * gap)
        for n in range(count)
    ]


def offenders(pages, fleet):
    return [each.host for each in rank_offenders(pages, fleet) if each.is_repeat_offender]


def test_a_repeat_offender_stands_out_from_its_fleet():
    assert offenders(pages_on("a", 2), 100) == ["a"]
    common = [page for number in range(60) for page in pages_on(f"n{number}", 1)]
    assert offenders([*common, *pages_on("a", 2), *pages_on("b", 5)], 100) == ["b"]


def test_one_event_one_users_bad_job_and_faults_of_code_make_no_offender():
    at_once = pages_on("a", 6, gap=timedelta(seconds=20))
    pages = [*at_once, *pages_on("b", 9, "unknown"), *pages_on("c", 9, "code")]
    assert offenders(pages, 100) == []
    assert {each.host: each.episodes for each in rank_offenders(pages, 100)} == {
        "a": 1,
        "b": 1,
        "c": 0,
    }
