"""An hour of mixed healthy jobs on one server with its defaults. Targets: no page; flat memory."""

import argparse
import collections
import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import jobs
from tests.support.receivers import Inbox
from tests.support.server import Server

SCRIPT = Path(__file__).parent / "jobs/long_training.py"
FRAMEWORKS = ("mpi4py", "horovod", "torch")
_SHORT_JOB_S = 60
_SAMPLED_EVERY_S = 10
_PARTS = 6


def start(folder, server, framework, seconds):
    variables = {"TRAIN_S": seconds, "STALLWATCH_WEBHOOK": "", "HOROVOD_CYCLE_TIME": 25}
    return jobs.start(folder, SCRIPT, framework, 2, (), ("--server", server.url), variables)


def megabytes(server, long_jobs):
    found = {"server": [psutil.Process(server.process.pid)]}
    for framework, job in long_jobs.items():
        found[f"{framework}: run"] = [psutil.Process(job.process.pid)]
        found[f"{framework}: sidecar"] = job.processes_running("stallwatch_agent.sidecar")
        found[f"{framework}: a rank"] = job.processes_running(SCRIPT.name)[-1:]
    return {
        name: max(process.memory_info().rss for process in processes) / 1e6
        for name, processes in found.items()
        if processes
    }


def run(folder, server, seconds):
    """Short jobs come and go beside three that last. Returns their number, sizes and incidents."""
    samples, numbers = collections.defaultdict(list), itertools.count()
    with contextlib.ExitStack() as stack:
        long_jobs = {
            framework: stack.enter_context(
                start(folder / framework, server, framework, seconds + 600)
            )
            for framework in FRAMEWORKS
        }
        for job in long_jobs.values():
            job.await_watching()
        ends_at = time.monotonic() + seconds
        while time.monotonic() < ends_at:
            with start(folder / f"short{next(numbers)}", server, "mpi4py", _SHORT_JOB_S) as short:
                while short.process.poll() is None:
                    for name, size in megabytes(server, long_jobs).items():
                        samples[name].append(size)
                    samples["(load)"].append(os.getloadavg()[0])
                    time.sleep(_SAMPLED_EVERY_S)
                assert short.finish() == 0, short.story()
        for job in long_jobs.values():
            assert job.process.poll() is None and "not watched" not in job.stderr, job.story()
        return next(numbers), samples, server.get("/api/v1/incidents")["incidents"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    minutes = parser.parse_args().minutes
    with (
        tempfile.TemporaryDirectory() as name,
        Inbox() as inbox,
        Server(Path(name), f'webhook = "{inbox.url}"') as server,
    ):
        short_jobs, samples, incidents = run(Path(name), server, minutes * 60)
    pages = [each for each in incidents if each["paged_at"]]
    print(f"{minutes:g} minutes, {len(FRAMEWORKS)} long and {short_jobs} short jobs: ", end="")
    print(f"{len(pages)} pages\n{'MB, in each sixth of the run':<30}")
    for name, sizes in samples.items():
        edges = [len(sizes) * part // _PARTS for part in range(_PARTS + 1)]
        parts = (sizes[a : max(b, a + 1)] for a, b in itertools.pairwise(edges))
        print(f"{name:<20}" + "".join(f"{statistics.median(part):8.1f}" for part in parts))
    for page in pages:
        print(f"paged: {page['kind']}: {page['summary']}")
    sys.exit(bool(pages))


if __name__ == "__main__":
    main()
