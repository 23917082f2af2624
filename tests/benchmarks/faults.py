"""Kills the server, sidecars and the receiver at random while real jobs run, half of which hang."""

import argparse
import collections
import contextlib
import itertools
import json
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from tests.benchmarks.replay import SCRIPT
from tests.support import jobs
from tests.support.receivers import Inbox
from tests.support.server import Server, free_port
from tests.support.tools import ROOT

RANKS, STEPS, JOBS_AT_ONCE = 3, 40, 3
_MEAN_GAP_S = 1.5
_PAGE_AWAITED_S = 180
"""Of time in which the server listens: one that never runs while a job hangs cannot page for it."""
_KILLED_EARLY = 0.25
"""The share of the server's kills that do not wait for it to start, which is slow under load."""


def receive(port, path):
    """The receiver's process. Like any good one, it stores a page before it says 200."""

    def store(post):
        with open(path, "a") as file:
            file.write(json.dumps({"id": post.headers["webhook-id"], **post.json}) + "\n")
        return 200, {}, ""

    with Inbox(port) as inbox:
        inbox.answer = store
        threading.Event().wait()


class Trial:
    def __init__(self, folder):
        self.folder = folder
        self.tally = collections.Counter()
        self.is_over = False
        self._running = set()
        self._culprits = {}
        self._numbers = itertools.count()
        self._received = folder / "received"
        self._received.touch()
        self._port = free_port()
        self.server = Server(folder, f'webhook = "http://127.0.0.1:{self._port}"', port=free_port())
        self.start_receiver()

    def start_receiver(self):
        code = f"from {__spec__.name} import receive; receive({self._port}, '{self._received}')"
        self.receiver = subprocess.Popen([sys.executable, "-c", code], cwd=ROOT)

    def stop_receiver(self):
        self.receiver.kill()
        self.receiver.wait()

    def kill(self, victim, chance):
        if victim == "server":
            if chance.random() > _KILLED_EARLY and not self.server.announced_url():
                self.server.await_start()
                time.sleep(chance.expovariate(1 / _MEAN_GAP_S))
            self.tally["servers killed as they started"] += not self.server.announced_url()
            self.server.kill()
            self.server.launch()
        elif victim == "receiver":
            self.stop_receiver()
            self.start_receiver()
        else:
            running = list(self._running)
            sidecars = [one for job in running for one in job.processes_running("agent.sidecar")]
            if not sidecars:
                return
            with contextlib.suppress(psutil.NoSuchProcess):
                chance.choice(sidecars).kill()
        self.tally[victim] += 1

    def pages(self, name):
        """The page's id once for each delivery, with the ranks that it names."""
        posts = map(json.loads, self._received.read_text().split("\n")[:-1])
        return [
            (post["id"], post["incident"]["ranks"])
            for post in posts
            if post["event"] == "firing" and post["job"]["name"] == name
        ]

    def await_page(self, name):
        awaited_s = 0
        while not self.pages(name) and awaited_s < _PAGE_AWAITED_S:
            time.sleep(0.2)
            awaited_s += 0.2 * bool(self.server.announced_url())

    def run_jobs(self, expected_output):
        while not self.is_over:
            number = next(self._numbers)
            name, short = f"job{number}", number % RANKS if number % 2 else -1
            variables = {"STEPS": STEPS, "SHORT": short, "STALLWATCH_WEBHOOK": ""}
            options = ["--server", self.server.url, "--job", name]
            self._culprits[name] = short
            with jobs.start(
                self.folder / name, SCRIPT, "mpi4py", RANKS, (), options, variables
            ) as job:
                self._running.add(job)
                if short < 0:
                    is_harmed = (job.finish(), job.stdout) != (0, expected_output)
                else:
                    self.await_page(name)
                    is_harmed = job.process.poll() is not None
                    job.signal_group(signal.SIGTERM)
                    job.finish()
                self._running.remove(job)
                self.tally["jobs harmed"] += is_harmed

    def judge(self):
        for name, short in self._culprits.items():
            pages = self.pages(name)
            distinct = dict(pages)
            is_right = short >= 0 and [short] in distinct.values()
            self.tally["hung jobs" if short >= 0 else "healthy jobs"] += 1
            self.tally["pages lost"] += short >= 0 and not is_right
            self.tally["false or second pages"] += len(distinct) - is_right
            self.tally["repeats under the same id"] += len(pages) - len(distinct)
            if len(distinct) != is_right or is_right != (short >= 0):
                print(f"{name}, short rank {short}: {distinct}", file=sys.stderr)


def unwatched_output(folder):
    command = [*jobs.launcher("mpi4py", RANKS).command, SCRIPT]
    variables = jobs.job_environment(folder, STEPS=STEPS, FRAMEWORK="mpi4py")
    return subprocess.check_output(command, env=variables, text=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    chance, victims = random.Random(arguments.seed), ("server", "sidecar", "receiver")
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        expected = unwatched_output(Path(scratch))
        trial = Trial(Path(scratch))
        stack.callback(trial.stop_receiver)
        stack.enter_context(trial.server)
        with ThreadPoolExecutor(JOBS_AT_ONCE) as pool:
            workers = [pool.submit(trial.run_jobs, expected) for _ in range(JOBS_AT_ONCE)]
            try:
                while sum(trial.tally[victim] for victim in victims) < arguments.kills:
                    time.sleep(chance.expovariate(1 / _MEAN_GAP_S))
                    trial.kill(chance.choice(victims), chance)
            finally:
                trial.is_over = True
            for worker in workers:
                worker.result()
        trial.server.restart()
        trial.server.await_storage()
        trial.judge()
    tally = trial.tally
    print("kills: " + ", ".join(f"{tally.pop(victim, 0)} of the {victim}" for victim in victims))
    for what, count in tally.items():
        print(f"{what:<32}{count:>4}")
    sys.exit(any(tally[what] for what in ("jobs harmed", "pages lost", "false or second pages")))


if __name__ == "__main__":
    main()
