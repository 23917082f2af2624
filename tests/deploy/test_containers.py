"""A job in a real container that has no stallwatch, started by a user who is not root."""

import subprocess

import pytest

from tests.deploy.machines import as_user, machine, users_folder
from tests.support.jobs import LIBRARY, Job
from tests.support.tools import ROOT, STALLWATCH, program, tool_environment

JOBS = ROOT / "tests/deploy/jobs"
_SYSTEM = ("bin", "lib", "lib64", "sbin")


def contents():
    """What the image holds, by where it lies in there."""
    python = tool_environment("horovod-mpi").resolve()
    return {"/usr": "/usr", str(python): python, "/site-packages": LIBRARY, "/jobs": JOBS}


def image_variables():
    return {
        "PATH": f"{tool_environment('horovod-mpi').resolve()}/bin:/usr/bin",
        "PYTHONPATH": "/site-packages",
        "FRAMEWORK": "mpi4py",
        "MPIR_CVAR_ENABLE_HEAVY_YIELD": "1",
        "OMP_NUM_THREADS": "1",
        "UCX_TLS": "self,sm",
        "HYDRA_IFACE": "lo",
        "FI_TCP_IFACE": "lo",
    }


def apptainer(folder):
    image = folder / "image"
    for name in (*contents(), "/proc", "/sys", "/dev", "/tmp", "/var/tmp", "/etc", "/stallwatch"):
        (image / name.lstrip("/")).mkdir(parents=True, exist_ok=True)
    for name in _SYSTEM:
        (image / name).symlink_to(f"usr/{name}")
    (image / ".singularity.d/env").mkdir(parents=True)
    exports = (f"export {name}={value}\n" for name, value in image_variables().items())
    (image / ".singularity.d/env/90-environment.sh").write_text("".join(exports))
    return [
        *(tool_environment("apptainer").resolve() / "bin/apptainer", "exec", "--containall"),
        # The test's host has few of the usual files, and the checkout may lie in /tmp.
        "--no-mount=bind-paths,tmp",
        *(f"--bind={source}:{target}:ro" for target, source in contents().items()),
        *("--pwd=/jobs", "--bind", "{stallwatch}:/stallwatch", image),
    ]


def bubblewrap(_):
    """As the container's root, like rootless Podman and Enroot."""
    return [
        *(program("bwrap"), "--unshare-all", "--uid", "0", "--gid", "0", "--clearenv"),
        *("--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--ro-bind", "/sys", "/sys"),
        *(word for name in _SYSTEM for word in ("--symlink", f"usr/{name}", f"/{name}")),
        *(word for target, source in contents().items() for word in ("--ro-bind", source, target)),
        *(word for pair in image_variables().items() for word in ("--setenv", *pair)),
        *("--hostname", "127.0.0.1", "--chdir", "/jobs", "--bind", "{stallwatch}", "/stallwatch"),
    ]


def contained(tmp_path, runtime, command, **variables):
    """Afterwards it lists what is left in the host's shared memory."""
    home = users_folder(tmp_path / "home")
    (home / "resolv.conf").touch()
    host = [*machine("localhost", home, [(home / "resolv.conf", "/etc/resolv.conf")]), *as_user()]
    then_list = ["sh", "-c", '"$@"; status=$?; ls /dev/shm >left; exit $status', "sh"]
    run = [STALLWATCH, "run", "--", *runtime(home), "sh", "/stallwatch/watch", *command]
    return Job(home, [*host, *then_list, *run], None, {"HOME": home, **variables})


@pytest.mark.parametrize("runtime", [apptainer, bubblewrap])
def test_a_blocked_rank_is_found_and_ended_from_outside(tmp_path, runtime):
    command = ["mpiexec", "-n", "2", "python", "train.py", "lock"]
    options = {"STALLWATCH_STALL_AFTER": 3, "STALLWATCH_ON_STALL": "kill"}
    with contained(tmp_path, runtime, command, **options) as job:
        page = job.page()
        lines = (JOBS / "train.py").read_text().splitlines()
        line = next(number for number, text in enumerate(lines, 1) if text.endswith("<- lock"))
        # Only a stack tells that line, so the sidecar has found the process by its outer pid.
        assert (page["kind"], page["ranks"]) == ("blocked", [1]), job.story()
        assert page["evidence"][0]["where"] == f"train.py:{line}"
        assert job.finish() == 124, job.story()
        assert "2 of 2 ranks (mpi4py)" in job.stderr
        assert (job.folder / "left").read_text() == ""


def test_a_healthy_job_keeps_its_status_and_the_images_path(tmp_path):
    script = """
import os, sys, anyframework
anyframework.init().barrier()
print(os.getuid(), os.listdir("/dev/shm"), os.environ.get("HOME"), sys.path[1], flush=True)
sys.exit(3)
"""
    with contained(tmp_path, bubblewrap, ["python", "-c", script]) as job:
        assert job.finish() == 3, job.story()
        assert job.stdout == "0 [] None /site-packages\n"
        assert job.document()["job"]["frameworks"] == ["mpi4py"]
        assert (job.folder / "left").read_text() == ""


@pytest.mark.parametrize(
    "obstacle", [{"STALLWATCH_DISABLE": "1"}, {"STALLWATCH_SHM_DIR": "/no/such/folder"}]
)
def test_the_container_still_runs_where_it_cannot_be_watched(tmp_path, obstacle):
    script = (
        "import importlib.util as u, os; print(u.find_spec('stallwatch'), os.getenv('PYTHONPATH'))"
    )
    with contained(tmp_path, bubblewrap, ["python", "-c", script], **obstacle) as job:
        assert job.finish() == 0, job.story()
        assert job.stdout == "None /site-packages\n"


def test_watch_hands_on_a_job_name_as_text(tmp_path):
    name = 'it\'s $(touch made) `touch made`\n"ü"'
    copy = [STALLWATCH, "sidecar", "--copy-probe", "my probe", "--job-id", "one"]
    subprocess.run(copy, env={"STALLWATCH_JOB": name}, cwd=tmp_path, check=True)
    show = ["sh", "my probe/watch", "printenv", "STALLWATCH_JOB"]
    assert subprocess.check_output(show, env={}, cwd=tmp_path, text=True) == f"{name}\n"
    assert not (tmp_path / "made").exists()
