"""The plugin by itself: under the sanitizers, without a folder or room, and as it is built."""

import array
import os
import platform
import random
import shutil
import subprocess
import sys
import zipfile

import msgspec
import pytest

from stallwatch._node import folder_name
from stallwatch_agent.nccl import setup
from stallwatch_agent.nccl.reader import NcclRecord
from stallwatch_agent.wire.nccl import Operation
from stallwatch_agent.wire.report import RankReport
from tests.support.hardware import SOURCES, built
from tests.support.tools import ROOT, need_root, program

SOURCE = setup.PLUGIN.with_name("plugin.c")


def stress(folder, *flags, prefix=(), operations=20_000):
    """Returns the records that it leaves."""
    variables = {"STALLWATCH_JOB_ID": "job", "STALLWATCH_SHM_DIR": str(folder)}
    plugin = built(SOURCE, "plugin.so", "-shared", "-fPIC", *flags)
    driver = built(SOURCES / "nccl_stress.c", "nccl_stress", *flags)
    # The sanitizers of older compilers cannot start among widely scattered addresses.
    fixed = [program("setarch"), platform.machine(), "-R"]
    done = subprocess.run(
        [*prefix, *fixed, driver, "3", str(operations)],
        env=variables | {"NCCL_PROFILER_PLUGIN": str(plugin), "PATH": os.environ["PATH"]},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return list(folder.glob("*/*.nccl"))


def own_folder(folder, mode=0o700):
    (path := folder / folder_name({"STALLWATCH_JOB_ID": "job"}, os.getuid())).mkdir(mode)
    return path


@pytest.mark.parametrize("sanitizers", ["address,undefined", "thread"])
def test_threads_lose_no_event_and_a_host_far_ahead_hides_nothing(sanitizers, tmp_path):
    own_folder(tmp_path)
    (path,) = stress(tmp_path, f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all")
    record = NcclRecord(str(path))
    assert record.refresh()
    first, *others = (each for each in record.communicators() if each.size == 1024)
    record.close()
    assert record.status == 0
    assert (first.collectives, first.pending) == (
        13_001,
        (Operation("all_gather", 10_001, 56, 0, True),),
    )
    for each in others:
        assert (each.collectives, each.pending, each.is_hidden) == (10_000, (), False)
        peers = {peer.rank: peer for peer in each.peers}
        assert (peers[2].steps_sent, peers[2].sends) == (20_000, 34)
        assert (peers[1].steps_awaited, peers[1].steps_received) == (20_000, 20_000)


def test_it_calls_nothing_that_allocates_locks_or_waits():
    listed = subprocess.check_output([program("nm"), "-Du", "-j", setup.PLUGIN], text=True)
    called = {name.partition("@")[0].lstrip("_").removesuffix("_chk") for name in listed.split()}
    at_the_start = {"getenv", "getuid", "geteuid", "getpid", "getrlimit", "clock_gettime"}
    for_its_file = {"lstat", "stat", "open", "posix_fallocate", "mmap", "close", "unlink"}
    compilers = ("ITM_", "cxa_", "gmon_", "stack_")
    assert {name for name in called if not name.startswith(compilers)} <= {
        *at_the_start,
        *for_its_file,
        *("on_exit", "snprintf", "strcmp", "strlen"),
    }


def test_it_keeps_out_of_a_folder_that_is_missing_or_not_private(tmp_path):
    assert stress(tmp_path, operations=100) == []
    own_folder(tmp_path, 0o755)
    assert stress(tmp_path, operations=100) == []


def test_a_limit_on_files_does_not_end_the_program(tmp_path):
    own_folder(tmp_path)
    assert stress(tmp_path, prefix=[program("prlimit"), "--fsize=4096"], operations=100) == []


@pytest.mark.parametrize("room", ["4k", "100k"])
def test_a_full_file_system_does_not_end_the_program(room, tmp_path):
    need_root()
    script = f'mount -t tmpfs -o size={room},mode=700 shm {own_folder(tmp_path)} && exec "$@"'
    stress(
        tmp_path, prefix=[program("unshare"), "--mount", "sh", "-c", script, "sh"], operations=100
    )


def test_whatever_a_job_writes_into_the_record_makes_a_valid_report(tmp_path):
    own_folder(tmp_path)
    (path,) = stress(tmp_path, operations=100)
    sound, chance = path.read_bytes()[:200_000], random.Random(1)
    for _ in range(40):
        words = array.array("Q", sound)
        for at in [*chance.sample(range(1, 50), 4), *chance.sample(range(50, len(words)), 3000)]:
            words[at] = chance.choice([0, 1, 2, 2**63, 2**64 - 1, chance.getrandbits(64)])
        path.write_bytes(words.tobytes())
        record = NcclRecord(str(path))
        assert record.refresh()
        place = record.place() or (0, 1)
        rank = RankReport(rank=place[0], world_size=place[1], pid=1, nccl=record.communicators())
        record.close()
        assert msgspec.json.decode(msgspec.json.encode(rank), type=RankReport) == rank


def test_no_other_plugin_is_displaced(tmp_path):
    plain = {"HOME": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path)}
    assert setup.why_not(plain) is None
    assert setup.why_not(plain | setup.variables(plain)) is None
    assert "inspector" in setup.why_not(plain | {"NCCL_PROFILER_PLUGIN": "inspector"})
    (tmp_path / "libnccl-net-cloud.so").write_bytes(b"\0ncclNet_v9\0ncclProfiler_v4\0")
    (tmp_path / "libnccl-net.so").write_bytes(b"\0ncclNet_v9\0")
    assert setup.why_not(plain) is None
    assert "net-cloud" in setup.why_not(plain | {"NCCL_NET_PLUGIN": "cloud"})
    (tmp_path / "libnccl-profiler.so").touch()
    assert "libnccl-profiler.so" in setup.why_not(plain)
    lines = b"# \xff\r\nNCCL_RAS_ADDR=localhost:1\r\nNCCL_PROFILER_PLUGIN=/opt/site.so\r\n"
    (tmp_path / ".nccl.conf").write_bytes(lines)
    assert "plugin /opt/site.so," in setup.why_not(plain)
    assert "NCCL_RAS_ADDR" not in setup.variables(plain)


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler", "false"])
def test_the_package_is_built_with_or_without_a_compiler(compiler, tmp_path):
    for name in ("agent", "server"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "hatch_build.py", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel"]
    subprocess.run(build, cwd=tmp_path, env=os.environ | {"CC": compiler}, check=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    has_plugin = f"stallwatch_agent/nccl/{setup.PLUGIN.name}" in zipfile.ZipFile(wheel).namelist()
    assert has_plugin == (compiler == "cc") == ("-any" not in wheel.name)
    paths = os.pathsep.join(str(tmp_path / name) for name in ("agent", "server"))
    doctor = [sys.executable, "-m", "stallwatch_cli", "doctor"]
    said = subprocess.run(doctor, env=os.environ | {"PYTHONPATH": paths}, capture_output=True)
    assert (b"install a C compiler" in said.stdout) != has_plugin, said
