"""One server process on one core, while simulated nodes of 8 ranks all hang at once."""

import argparse
import asyncio
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import uvloop

from tests.benchmarks import replay
from tests.benchmarks.replay import RANKS, SHORT
from tests.support.receivers import Inbox
from tests.support.server import Server, free_port

_TICK_S = 0.25
"""A sidecar samples this often, so the nodes notice a hang within this time of each other."""
_POLL_S = 1.0
_PAGES_AWAITED_S = 90
_MEMORY_TARGET_MB, _SCRAPE_TARGET_S = 2000, 1.0


@dataclass(frozen=True)
class Case:
    jobs: int
    ranks: int
    target_s: float | None
    framework: str = "mpi4py"
    tensors: int = 1
    hung: int = 1
    """How many of the jobs hang, all at the same moment."""


CASES = {
    "8": Case(1, 8, 5),
    "16k": Case(1, 16_384, 5),
    "2000-jobs": Case(2000, 8, 5),
    "2000-hung": Case(2000, 8, None, hung=2000),
    "100k": Case(1, 100_000, 15),
    "1k-names": Case(1, 1000, 5, "horovod", 1000),
    "10k-names": Case(1, 10_000, 5, "horovod", 1000),
    "100k-names": Case(1, 100_000, 15, "horovod", 1000),
}


async def follow(port, job_id, begin_at):
    """As the job's ``stallwatch run`` does."""
    await asyncio.sleep(begin_at - time.monotonic())
    while True:
        connection = await replay.Connection.open(port)
        await connection.request(f"GET /api/v1/jobs/{job_id}?ranks=false".encode())
        connection.close()
        await asyncio.sleep(max(_POLL_S, connection.poll_after_s))


async def time_scrape(port):
    began = time.monotonic()
    connection = await replay.Connection.open(port)
    await connection.request(b"GET /metrics")
    connection.close()
    return time.monotonic() - began


def proofs(inbox):
    """A prediction may page a moment sooner, but it is the proof that is timed."""
    return [post for post in inbox.taken if b'"certainty":"proven"' in post.body]


async def play(case, recording, server, inbox):
    nodes, chance = case.ranks // RANKS, random.Random(1)
    culprit = chance.randrange(nodes)
    reports = [recording.healthy, *(report for _, report in recording.stalled)]
    formats = [[replay.template(r, case.ranks, is_odd) for r in reports] for is_odd in (0, 1)]
    joining_s = max(2, case.jobs * nodes / 400)
    began = time.monotonic()
    hang = began + joining_s + 15
    players = []
    for job in range(case.jobs):
        for node in range(nodes):
            late = chance.uniform(0, _TICK_S)
            moments = [hang + late + offset for offset, _ in recording.stalled]
            moments *= job < case.hung
            begin_at = began + chance.uniform(0, joining_s)
            place = f"job-{job}", node, job * nodes + node, formats[node == culprit]
            players.append(replay.play_node(server.port, *place, moments, begin_at))
        first_poll_at = began + joining_s + 2 + chance.uniform(0, max(1, case.jobs / 100))
        players.append(follow(server.port, f"job-{job}", first_poll_at))

    process = psutil.Process(server.process.pid)
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(player) for player in players]
        await asyncio.sleep(hang - 10 - time.monotonic())
        process.cpu_percent()
        await asyncio.sleep(9)
        healthy_cpu = process.cpu_percent()
        scrapes = [await time_scrape(server.port)]
        assert not inbox.taken, f"a page before the hang: {inbox.taken[0].body[:1500]}"
        while len(proofs(inbox)) < case.hung and time.monotonic() < hang + _PAGES_AWAITED_S:
            await asyncio.sleep(0.1)
        await asyncio.sleep(hang + recording.stalled[-1][0] + 2 - time.monotonic())
        scrapes.append(await time_scrape(server.port))
        for task in tasks:
            task.cancel()

    pages = {post.json["job"]["id"]: post for post in reversed(proofs(inbox))}.values()
    verdicts = {(p.json["incident"]["kind"], *p.json["incident"]["ranks"]) for p in pages}
    assert verdicts == {(recording.kind, culprit * RANKS + SHORT)}, str(verdicts)[:500]
    firings = sum(post.json["event"] == "firing" for post in inbox.taken)
    assert len(pages) == firings == case.hung, f"{firings} pages, {len(pages)} proven"
    status = Path(f"/proc/{process.pid}/status").read_text()
    peak_mb = int(status.split("VmHWM:")[1].split()[0]) / 1000
    return [page.at - hang for page in pages], healthy_cpu, peak_mb, max(scrapes)


def measure(folder, case, recording):
    cores = sorted(os.sched_getaffinity(0))
    with Inbox() as inbox, Server(folder, f'webhook = "{inbox.url}"', port=free_port()) as server:
        for thread in psutil.Process(server.process.pid).threads():
            os.sched_setaffinity(thread.id, cores[:1])
        os.sched_setaffinity(0, cores[1:] or cores)
        try:
            return uvloop.run(play(case, recording, server, inbox))
        finally:
            os.sched_setaffinity(0, cores)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().cases or CASES
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print(
        "jobs x ranks   hung tensors  last page (target)  median  healthy CPU  peak memory  scrape"
    )
    recordings, is_met = {}, True
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            case, folder = CASES[name], Path(scratch, name)
            kind = case.framework, case.tensors
            if kind not in recordings:
                recordings[kind] = replay.record(folder, *kind, 150 if case.tensors == 1 else 40)
            delays, cpu, peak_mb, scrape_s = measure(folder, case, recordings[kind])
            is_met &= max(delays) <= (case.target_s or _PAGES_AWAITED_S)
            is_met &= peak_mb < _MEMORY_TARGET_MB and scrape_s < _SCRAPE_TARGET_S
            print(
                f"{case.jobs:>4} x {case.ranks:<7}{case.hung:>5}{case.tensors:>8}"
                f"{max(delays):>9.1f} s ({case.target_s or '-':>2} s)"
                f"{statistics.median(delays):>7.1f} s{cpu:>12.0f}%"
                f"{peak_mb:>10.0f} MB{scrape_s:>6.2f} s",
                flush=True,
            )
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
