"""What the observer sees of real processes."""

import os
import signal
import socket
import subprocess
import sys
import threading

import msgspec
import pytest

from stallwatch_agent.process import (
    blockers,
    growth,
    procfs,
    python_stacks,
    sampled_process,
    sleeps,
    sockets,
    starvation,
)
from stallwatch_agent.process.activity import activity, made_output
from stallwatch_agent.process.tree import descendants
from stallwatch_agent.wire.process import Process
from tests.support import observing
from tests.support.tools import program, tool_environment, wait_for

stage = observing.stage


def main(process):
    return process.threads[0]


def user_line(thread):
    return next((frame.where for frame in thread.stack or () if frame.user), None)


def blocker_at(stage, pid, mark="here"):
    line = stage.line(mark)
    return stage.observe(pid, lambda seen: user_line(main(seen)) == line and main(seen).blocker)


def settled(stage, pid, samples=3):
    """Several observations in a row, all made after the script said that it is under way."""
    wait_for((stage.folder / "ready").exists, "the script to start")
    seen = []

    def enough(process):
        if process not in seen:
            seen.append(process)
        return len(seen) > samples

    stage.observe(pid, enough)
    return seen[1:]


@pytest.mark.parametrize(
    ("statement", "kind"),
    [
        ("input()", "stdin"),
        ("time.sleep(999)", "sleep"),
        ("threading.Event().wait()", "lock"),
        ("os.read(os.pipe()[0], 1)", "pipe_read"),
        ("os.write(os.pipe()[1], bytes(2**21))", "pipe_write"),
        ("select.select([0], [], [])", "stdin"),
        ("select.select([os.pipe()[0]], [], [])", "pipe_read"),
    ],
)
def test_says_what_a_thread_sleeps_on(stage, statement, kind):
    job = stage.python(f"import os, select, threading, time\n{statement}  # here\n")
    assert blocker_at(stage, job.pid).kind == kind


def test_names_a_locked_file_its_mount_and_its_holder(stage):
    holder = stage.start(program("flock"), "data.lock", "sh", "-c", "touch held; exec sleep 999")
    wait_for((stage.folder / "held").exists, "the lock to be taken")
    job = stage.python(
        "import fcntl\nf = open('data.lock')\nfcntl.flock(f, fcntl.LOCK_EX)  # here\n"
    )
    blocker = blocker_at(stage, job.pid)
    assert (blocker.kind, blocker.target) == ("file_lock", str(stage.folder / "data.lock"))
    assert blocker.pids == (holder.pid,)
    assert blocker.mount.startswith("/")
    strangers = stage.observe(job.pid, lambda seen: seen.relatives)
    assert [(each.pid, each.parent) for each in strangers] == [(holder.pid, None)]


@pytest.mark.parametrize("timeout", [None, 999])
def test_names_a_sockets_peer(stage, timeout):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        job = stage.python(f"""
            import socket
            peer = socket.create_connection(("127.0.0.1", {port}), {timeout})
            peer.recv(1)  # here
        """)
        blocker = blocker_at(stage, job.pid)
    assert (blocker.kind, blocker.target) == ("socket", f"127.0.0.1:{port}")


def test_names_a_file_that_does_not_open_without_opening_it(stage):
    os.mkfifo(stage.folder / "shard")
    job = stage.python("open('shard')  # here\n")
    blocker = blocker_at(stage, job.pid)
    assert (blocker.kind, blocker.target) == ("file", str(stage.folder / "shard"))
    assert job.poll() is None


@pytest.mark.parametrize("python", ["current", "py38"])
def test_each_stack_belongs_to_its_own_thread(stage, python):
    executable = sys.executable if python == "current" else tool_environment(python) / "bin/python"
    script = """
        import threading, time
        def spin():
            while True: pass  # spins
        threading.Thread(target=spin, name="spinner").start()
        for _ in range(5):
            threading.Thread(target=threading.Event().wait).start()
        input()  # here
    """
    job = stage.python(script, executable)
    assert blocker_at(stage, job.pid).kind == "stdin"

    def busy_once_settled(seen):
        is_settled = sorted(thread.count for thread in seen.threads) == [1, 1, 5]
        busy = [thread for thread in seen.threads if thread.working and not thread.main]
        return is_settled and len(busy) == 1 and busy

    busy = stage.observe(job.pid, busy_once_settled)
    assert [(each.name, user_line(each)) for each in busy] == [("spinner", stage.line("spins"))]


def test_reads_a_process_that_holds_the_gil_or_is_stopped(stage):
    job = stage.python("import ctypes\nctypes.PyDLL(None).sleep(999)  # here\n")
    blocker_at(stage, job.pid)
    assert main(stage.look(job.pid)).holds_gil
    assert procfs.stat(job.pid).state == "S"
    job.send_signal(signal.SIGSTOP)
    stage.observer.forget(job.pid)
    seen = stage.observe(job.pid, lambda seen: seen.state == "stopped" and seen)
    assert user_line(main(seen)) == stage.line("here")


@pytest.mark.parametrize(
    "loop",
    [
        "time.sleep(0.001)",
        "time.sleep(0.1); os.path.exists('flag')",
        "time.sleep(0.2); print('still waiting', flush=True)",
    ],
)
def test_a_loop_that_only_wakes_and_sleeps_is_idle(stage, loop):
    job = stage.python(f"import os, time\nopen('ready', 'w')\nwhile True: {loop}\n")
    assert not any(seen.working for seen in settled(stage, job.pid))


@pytest.mark.parametrize(
    "loop",
    [
        "sum(range(1000))",
        "out.write(bytes(8192)); time.sleep(0.1)",
        "open(sys.executable, 'rb').read(16384); time.sleep(0.1)",
        "subprocess.run([sys.executable, '-c', 'sum(range(10**6))'])",
        "thread = threading.Thread(target=sum, args=[range(10**6)]); thread.start(); thread.join()",
    ],
)
def test_computing_and_slow_io_are_work(stage, loop):
    job = stage.python(f"""
        import subprocess, sys, threading, time
        out = open('ready', 'wb', buffering=0)
        while True: {loop}
    """)
    last = settled(stage, job.pid)[-1]
    assert last.worked_s is not None
    assert last.seen_s - last.worked_s < 2


def test_a_trickling_download_is_work(stage):
    done = threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:
        job = stage.python(f"""
            import socket
            peer = socket.create_connection({server.getsockname()})
            open('ready', 'w')
            while peer.recv(4096): pass
        """)
        with server.accept()[0] as connection:

            def trickle():
                while not done.wait(0.1):
                    connection.send(bytes(100))

            sender = threading.Thread(target=trickle)
            sender.start()
            last = settled(stage, job.pid)[-1]
            done.set()
            sender.join()
            assert last.worked_s is not None
            assert last.transferred > 0
            stage.observe(job.pid, lambda seen: not seen.working)


@pytest.mark.parametrize(
    ("resource", "leak"),
    [
        ("memory", "b'x' * 2**20"),
        ("threads", "threading.Thread(target=time.sleep, args=[999]).start()"),
        ("descriptors", "open('/dev/null')"),
    ],
)
def test_sees_growth(stage, resource, leak):
    job = stage.python(f"""
        import threading, time
        kept = []
        for _ in range(600):
            kept.append({leak})
            time.sleep(0.04)
    """)
    found = stage.observe(job.pid, lambda seen: [g for g in seen.growth if g.resource == resource])
    assert found[0].now > found[0].start


def test_a_report_of_a_crowded_process_is_small_valid_and_holds_no_secret(stage):
    stage.write(
        "job.py",
        """
        import multiprocessing, subprocess, threading, time
        def descend(depth, password):
            return descend(depth - 1, password) if depth else time.sleep(999)
        for _ in range(20):
            multiprocessing.Process(target=descend, args=[3, "hunter2"]).start()
        subprocess.Popen(["sh", "-c", "sleep 999; echo hunter2"])
        for n in range(80):
            threading.Thread(target=descend, args=[100, "hunter2"], name="\\udcff" * 999).start()
        input()  # here
        """,
    )
    job = stage.start(sys.executable, "job.py", "--token=hunter2", env={"KEY": "hunter2"})
    blocker_at(stage, job.pid)
    seen = stage.observe(job.pid, lambda s: any(each.count == 20 for each in s.relatives) and s)
    encoded = msgspec.json.encode(seen)
    assert msgspec.json.decode(encoded, type=Process) == seen
    assert seen.command == "python job.py"
    assert b"hunter2" not in encoded
    assert len(encoded) < 8000


def test_without_the_right_to_trace_it_still_sees_the_wait_and_says_what_it_misses(stage):
    """Yama is absent from some kernels, so the two reads that it refuses are refused here."""
    job = stage.python("open('ready', 'w')\ninput()\n")
    wait_for((stage.folder / "ready").exists, "the script to start")
    refused = (f"/proc/{job.pid}/mem", "/syscall")
    real_read = procfs.read
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            procfs, "read", lambda path: "" if path.endswith(refused) else real_read(path)
        )
        patch.setattr(python_stacks, "_may_trace", lambda pid: False)
        seen = stage.observe(job.pid, lambda seen: main(seen).blocker and seen)
    assert main(seen).blocker.kind == "stdin"
    assert main(seen).stack is None
    assert "not permitted" in seen.unseen[0]


def test_a_read_that_hangs_is_given_up_and_not_repeated():
    release = threading.Event()
    assert procfs.with_timeout(-1, release.wait, "gave up") == "gave up"
    assert procfs.with_timeout(-1, lambda: "read", "still stuck") == "still stuck"
    release.set()
    wait_for(lambda: procfs.with_timeout(-1, lambda: True, False), "reads to be tried again")


def test_writing_holds_until_the_last_slow_write_is_long_past(stage):
    job = stage.python("""
        import os, time
        while not os.path.exists("enough"):
            with open("log", "a") as log:
                log.write("x")
            time.sleep(0.7)
        time.sleep(999)
    """)
    assert stage.observer.writing(job.pid)
    stage.observe(job.pid, lambda seen: seen.seen_s > 6)
    assert stage.observer.writing(job.pid)
    (stage.folder / "enough").touch()
    stage.observe(job.pid, lambda _: not stage.observer.writing(job.pid))


def test_a_process_that_is_gone_has_no_observation(stage):
    job = stage.start("sleep", "999")
    stage.observe(job.pid, lambda seen: seen)
    job.kill()
    job.wait()
    wait_for(lambda: stage.look(job.pid) is None, "the observation to be dropped")
    assert descendants(job.pid) == []
    assert activity(job.pid) == (0, 0)


def test_activity_counts_the_output_of_descendants(stage):
    script = "read a; sh -c 'head -c 9999999 /dev/zero >/dev/null; echo done; touch ready'; read b"
    with (stage.folder / "out").open("w") as out:
        job = stage.start("sh", "-c", script, stdout=out, stderr=subprocess.STDOUT)
    blocked = stage.observe(job.pid, lambda seen: main(seen).blocker)
    before = activity(job.pid)
    assert blocked.kind == "stdin"
    assert not made_output(before, activity(job.pid))
    job.stdin.write(b"\n")
    job.stdin.flush()
    wait_for((stage.folder / "ready").exists, "the child to finish")
    wait_for(lambda: not descendants(job.pid), "the child to be reaped")
    assert made_output(before, activity(job.pid))


def test_a_command_that_ends_while_the_stacks_are_read_still_counts(stage, monkeypatch):
    job = stage.python(
        """
        import itertools, subprocess
        for shard in itertools.count():
            subprocess.run(["head", f"-c{shard + 1}"])
        """
    )
    take_stacks = sampled_process.take_stacks

    def outlasting_the_command(*arguments, **options):
        for pid in descendants(job.pid):
            os.kill(pid, signal.SIGKILL)
            wait_for(lambda pid=pid: pid not in descendants(job.pid), "the command to be reaped")
        return take_stacks(*arguments, **options)

    monkeypatch.setattr(sampled_process, "take_stacks", outlasting_the_command)
    stage.observe(job.pid, lambda seen: any(e.kind == "child" and e.count > 1 for e in seen.events))


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (sampled_process, "take_stacks"),
        (blockers.Blockers, "resolve"),
        (sockets, "traffic"),
        (growth.ResourceGrowth, "read"),
        (sleeps.SleepLength, "read"),
        (starvation.Starvation, "update"),
    ],
)
def test_a_source_that_raises_costs_only_its_own_part(stage, owner, name, monkeypatch, caplog):
    def broken(*_, **__):
        raise KeyError("broken source")

    broken.__module__ = getattr(owner, name).__module__
    monkeypatch.setattr(owner, name, broken)
    job = stage.python("import socket, time\nkept = socket.socket()\ntime.sleep(999)  # here\n")

    def shows_the_rest(seen):
        parts = {
            sampled_process: user_line(main(seen)) == stage.line("here"),
            blockers.Blockers: main(seen).blocker and main(seen).blocker.kind == "sleep",
            sleeps.SleepLength: seen.nap_s,
        }
        is_told = any("broken source" in note for note in seen.unseen)
        return is_told and all(is_shown for source, is_shown in parts.items() if source != owner)

    stage.observe(job.pid, shows_the_rest)
    (logged,) = [each for each in caplog.records if "broken source" in str(each.exc_info)]
    assert logged.name == broken.__module__
