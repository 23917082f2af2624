"""Real jobs on a node whose GPU driver is a stand-in."""

import json
import subprocess

import pytest

from tests.gpu import hardware_check
from tests.support import jobs
from tests.support.hardware import WITH_PLUGIN, Gpus, Ports, under_mpiexec
from tests.support.tools import STALLWATCH, need_root, wait_for

LATE = ("--stall-after", "600")
TOPICS = ("gpus", "fabric", "nccl")


def source(job):
    return hardware_check.latest_report(job).get("evidence", {}).get("gpus", {})


def reported(job):
    return source(job).get("gpus", [])


def training(folder, gpus, fault="freezes", options=LATE, **more):
    """It trains until the file ``fault`` or ``stop`` appears."""
    variables = gpus.variables | {"HOLD": 1, "STALLWATCH_RECORD": folder / "reports.jsonl"} | more
    return jobs.Job(folder, under_mpiexec(fault), (*WITH_PLUGIN, *options), variables)


def await_ties(job, count=3):
    job.wait_for(lambda: len(reported(job)) == count, "each rank to be tied to its GPU")


def helpers(job):
    return job.processes_running("stallwatch_agent.nvml")


def test_a_fatal_xid_pages_at_once_and_ends_the_job_that_it_has_stopped(tmp_path):
    gpus = Gpus(tmp_path, count=4)
    gpus.xid(0, 48)
    options = "--stall-after", "3", "--on-stall", "kill"
    with training(tmp_path, gpus, options=options) as job:
        await_ties(job)
        gpus.xid(3, 79)  # Another job's.
        gpus.xid(1, 79)
        page = job.page()
        assert (page["kind"], page["ranks"], page["fault_in"]) == ("gpu_fault", [1], "machine")
        assert page["summary"].startswith(f"GPU 1 of {page['hosts'][0]} had Xid 79 (it has fallen")
        assert "reboot the node" in page["advice"]
        gpus.set(1, lost=1)
        (tmp_path / "fault").touch()
        assert job.finish() == 124
        (incident,) = [each for each in job.incidents() if each["severity"] == "page"]
        assert (incident["id"], incident["kind"]) == (page["id"], "gpu_fault")
        wait_for(lambda: not helpers(job), "the helper to end")


def test_a_driver_that_hangs_is_a_fault_only_once_ranks_wait_for_it(tmp_path):
    gpus = Gpus(tmp_path)
    with training(tmp_path, gpus) as job:
        await_ties(job)
        gpus.set(1, hang=1)
        job.wait_for(lambda: source(job).get("driver", {}).get("silent_s", 0) > 9, "its silence")
        assert not job.pages()
        (tmp_path / "fault").touch()
        page = job.page()
        assert (page["kind"], page["ranks"], page["fault_in"]) == ("gpu_fault", [1], "machine")
        assert "no longer answers a question about GPU 1" in page["summary"]
        assert len(helpers(job)) == 1


def test_a_driver_that_never_answers_costs_the_job_nothing(tmp_path):
    gpus = Gpus(tmp_path)
    (gpus.folder / "hang").touch()
    with jobs.Job(tmp_path, under_mpiexec("none"), WITH_PLUGIN, gpus.variables) as job:
        assert (job.finish(), job.pages()) == (0, [])
        wait_for(lambda: not helpers(job), "the helper to end")


@pytest.mark.parametrize(
    ("xid", "fault_in", "words"), [(31, "code", "compute-sanitizer"), (94, "machine", "drain")]
)
def test_an_xid_explains_a_rank_that_crashes(xid, fault_in, words, tmp_path):
    gpus = Gpus(tmp_path)
    with training(tmp_path, gpus, "crashes") as job:
        await_ties(job)
        gpus.xid(1, xid)
        job.wait_for(lambda: reported(job)[1].get("errors"), "the Xid")
        (tmp_path / "fault").touch()
        page = job.page()
        assert (page["kind"], page["ranks"], page["fault_in"]) == ("gpu_fault", [1], fault_in)
        assert words in page["advice"]
        assert "exited with status 3" in str(page["evidence"])


def test_wear_is_a_notice_while_the_job_goes_on(tmp_path):
    gpus = Gpus(tmp_path)
    gpus.set(2, field_230_0=1)
    with training(tmp_path, gpus) as job:
        await_ties(job)
        gpus.set(0, remap_pending=1, ecc=2, link_3=0, field_163_2=20, reasons=0x40)
        gpus.xid(1, 63)
        kinds = {"remap_pending", "memory", "link_down", "link_errors"}
        job.wait_for(
            lambda: {e["kind"] for e in reported(job)[0].get("errors", ())} == kinds, "wear"
        )
        errors = {each["kind"]: each for each in reported(job)[0]["errors"]}
        assert (errors["link_errors"]["count"], errors["memory"]["count"]) == (3, 2)
        assert errors["link_down"]["code"] == 3
        job.wait_for(lambda: job.incident("gpu_fault")["ranks"] == [0, 2], "both GPUs")
        (tmp_path / "stop").touch()
        assert (job.finish(), job.pages()) == (0, [])


def test_an_old_driver_costs_only_its_missing_figures(tmp_path):
    gpus = Gpus(tmp_path, is_old=True)
    gpus.set(1, reasons=0x20)
    with training(tmp_path, gpus) as job:
        await_ties(job)
        job.wait_for(lambda: reported(job)[1].get("throttled"), "throttling")
        assert [(each["celsius"], each.get("errors")) for each in reported(job)] == [(55, None)] * 3
        gpus.set(2, lost=1)
        assert "GPU 2 of" in job.page("gpu_fault")["summary"]


def test_a_rank_names_its_own_gpu_where_the_driver_knows_other_pids(tmp_path):
    gpus = Gpus(tmp_path)
    variables = gpus.variables | {"CULPRIT": 1, "STALLWATCH_RECORD": tmp_path / "reports.jsonl"}
    with jobs.start(
        tmp_path, "horovod_on_a_gpu.py", "horovod", 2, ["hangs"], LATE, variables
    ) as job:
        await_ties(job, 2)
        gpus.xid(1, 119)
        assert job.page("gpu_fault")["ranks"] == [1]


def test_the_check_for_a_real_gpu_passes_on_the_simulated_one(tmp_path):
    hardware_check.check(tmp_path, "torch-simulated")


def test_under_pytorch_the_plugin_names_the_dead_link(tmp_path):
    options, variables = (*WITH_PLUGIN, "--stall-after", "3"), {"CULPRIT": 1}
    arguments = "on_a_gpu.py", "torch-simulated", 3, ["link_dies", "item"]
    with jobs.start(tmp_path, *arguments, options, variables) as job:
        page = job.page()
        assert (page["kind"], page["ranks"]) == ("transport_stall", [1, 2]), job.story()
        assert page["fault_in"] == "machine"
        assert any((line["where"] or "").startswith("on_a_gpu.py") for line in page["evidence"])


def doctor(folder, variables, prefix=()):
    environment = jobs.job_environment(folder, **variables)
    said = subprocess.check_output([*prefix, STALLWATCH, "doctor", "--json"], env=environment)
    checks = json.loads(said)["checks"]
    return {c["topic"]: (c["verdict"], c["what"]) for c in checks if c["topic"] in TOPICS}


def test_doctor_speaks_only_of_hardware_that_is_there(tmp_path):
    need_root()
    gpus, ports = Gpus(tmp_path), Ports(tmp_path)
    assert doctor(tmp_path, {}) == {}
    assert doctor(tmp_path, gpus.variables, ports.prefix()) == {
        "gpus": ("ok", "3 GPUs, with no error"),
        "fabric": ("ok", "1 of 2 ports up"),
        "nccl": ("ok", "the plugin is ready for --nccl-plugin on"),
    }
    gpus.set(2, field_230_0=2)
    assert doctor(tmp_path, gpus.variables)["gpus"] == (
        "partly",
        "GPU 2 needs a reboot, says its driver",
    )
    (gpus.folder / "not_loaded").touch()
    assert "Driver Not Loaded" in doctor(tmp_path, gpus.variables)["gpus"][1]
