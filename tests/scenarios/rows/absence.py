"""Ranks that are stuck, starved or only slow, for reasons of their own."""

import subprocess
import sys
import time
from dataclasses import dataclass
from functools import partial

from tests.scenarios.scenario import Scenario
from tests.support import jobs
from tests.support.tools import program

ALONE = ("python",)
ALONE_FIRST = ("python", "mpi4py", "horovod", "torch")
STALL_AFTER_S = 2
QUICK = ("--stall-after", str(STALL_AFTER_S), "--busy-after", "120")
OUTLASTING = {"PAUSE": str(2 * STALL_AFTER_S)}
PAIR_FIRST = (2, 3, 4, 5, 6, 8)


def build_marian(folder):
    binary = folder / "marian"
    subprocess.run([program("cc"), jobs.JOBS / "marian.c", "-pthread", "-o", binary], check=True)
    return binary


@dataclass(frozen=True)
class Marian(Scenario):
    def start(self, folder, draw):
        folder.mkdir(parents=True, exist_ok=True)
        return jobs.Job(folder, [build_marian(folder), *self.args], self.options, cwd=jobs.JOBS)


@dataclass(frozen=True)
class Command(Scenario):
    """``script`` is a program."""

    def start(self, folder, draw):
        return jobs.Job(folder, [program(self.script), *self.args], self.options, self.variables)


def type_later(prompt, answer):
    def act(job, draw):
        job.await_output(prompt)
        time.sleep(2 * STALL_AFTER_S + 1)  # The person must outlast --stall-after.
        job.process.stdin.write(f"{answer}\n".encode())
        job.process.stdin.flush()

    return act


row = partial(Scenario, options=QUICK, sizes=PAIR_FIRST)
alone = partial(row, frameworks=ALONE, sizes=(1,))
marian = partial(Marian, script="marian_validate.py", frameworks=ALONE, sizes=(1,), options=QUICK)
command = partial(Command, frameworks=ALONE, sizes=(1,), options=QUICK)
exit_hang = partial(row, script="deepspeech.py", kind="exit_hang", frameworks=ALONE_FIRST)
loader = partial(row, script="starved_loader.py", kind="input_stall")
stuck = partial(row, script="stuck.py", kind="blocked")
healthy = partial(row, script="long_phases.py", variables=OUTLASTING)

SCENARIOS = [
    alone("wave_u_net", "wave_u_net.py", kind="input_stall", line="worker", mentions=("spawn",)),
    alone(
        "openspeech",
        "openspeech.py",
        kind="slow_phase",
        severity="notice",
        line="decode",
        mentions=("working, not stuck", r"reads .*B/s"),
        variables={"PAUSE": "6"},
    ),
    exit_hang("deepspeech_thread", args=("thread", "0"), line="holder", mentions=('"feeder"',)),
    exit_hang("deepspeech_child", args=("child", "0"), line="holder", mentions=("being joined",)),
    exit_hang("deepspeech_atexit", args=("atexit", "0"), line="holder", mentions=("handler feed",)),
    exit_hang("deepspeech_destructor", args=("native", "0"), mentions=("native destructor",)),
    marian(
        "marian_script_reads_stdin",
        args=("script", f"{sys.executable} marian_validate.py output.txt"),
        kind="blocked",
        line="stdin",
        mentions=(r"marian_validate\.py.* stdin",),
    ),
    marian("marian_prefetcher", args=("prefetcher",), kind="resource_leak", mentions=("memory",)),
    row(
        "athena_leaked_threads",
        "athena.py",
        kind="gil_contention",
        line="spin",
        mentions=("12 threads", "counts are equal"),
    ),
    row(
        "athena_leaked_threads_in_tensorflow",
        "athena_tensorflow_threads.py",
        in_ci=False,
        kind="gil_contention",
        frameworks=("horovod",),
        line="spin",
        mentions=("12 threads", "counts are equal"),
    ),
    loader("loader_worker_hangs", args=("hangs",), line="read", mentions=(r"127\.0\.0\.1",)),
    loader("loader_worker_is_killed", args=("killed",), mentions=("SIGKILL",)),
    stuck("question_on_stdin", args=("stdin",), line="stdin", fixed_culprit=0, mentions=("stdin",)),
    stuck("waits_for_a_socket", args=("socket",), line="socket", mentions=(r"127\.0\.0\.1",)),
    stuck("waits_for_a_child", args=("child",), line="child", mentions=("yes.* full",)),
    stuck("waits_for_a_file_lock", args=("file_lock",), line="flock", mentions=(r"cache\.lock",)),
    stuck("polls_for_ever", args=("poll",), line="poll", mentions=("polls",)),
    stuck("leaks_threads", args=("threads",), kind="resource_leak", mentions=("threads",)),
    healthy("long_checkpoint", args=("checkpoint",)),
    healthy("slow_download", args=("fetch",)),
    healthy("preprocessing_in_a_child", args=("convert",)),
    healthy("lone_evaluation", args=("score",)),
    healthy("compiles_and_recompiles", args=("compile_graph",)),
    healthy("sleeping_steps", args=("sleeping_steps",), variables={"PAUSE": "3"}),
    healthy("iterator_is_slow_to_close", script="slow_to_close.py"),
    healthy("breakpoint", args=("debug",), fixed_culprit=0, act=type_later("(Pdb)", "continue")),
    command("shell", "bash", ("--norc", "-i"), variables={"PS1": "%"}, act=type_later("%", "exit")),
]
