"""One server process on one core, while simulated nodes of 8 ranks all hang at once."""

import argparse
import asyncio
import contextlib
import http.client
import itertools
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

from stallwatch_agent.wire.times import RANKS_TIMED
from tests.benchmarks import replay
from tests.benchmarks.replay import RANKS, SHORT
from tests.support.receivers import Inbox
from tests.support.server import Server, free_port

_TICK_S = 0.25
"""A sidecar samples this often, so the nodes notice a hang within this time of each other."""
_POLL_S = 1.0
_SCRAPE_EVERY_S = 5.0
_PAGES_AWAITED_S = 90
_HUNG_S = 10
"""How long the jobs hang on after their pages."""
_PROOF = b'"certainty":"proven"'
"""A prediction may page a moment sooner, but it is the proof that is timed."""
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


@dataclass(frozen=True)
class Result:
    delays: list[float]
    """From the hang to each job's page."""
    stall_cpu_s: float
    """The server's, from the hang to the last page."""
    healthy_cpu: float
    peak_mb: float
    scrapes: list[float]

    def meets(self, case):
        is_prompt = max(self.delays) <= (case.target_s or _PAGES_AWAITED_S)
        is_lean = self.peak_mb < _MEMORY_TARGET_MB and max(self.scrapes) < _SCRAPE_TARGET_S
        return is_prompt and is_lean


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


async def follow(port, job_id, begin_at, heard):
    """As the job's ``stallwatch run`` does."""
    await asyncio.sleep(begin_at - time.monotonic())
    await heard.wait()
    while True:
        connection = await replay.Connection.open(port)
        await connection.request(f"GET /api/v1/jobs/{job_id}?ranks=false".encode())
        connection.close()
        await asyncio.sleep(max(_POLL_S, connection.poll_after_s))


def time_scrape(port):
    """On a thread, so that the simulator's own backlog is not counted."""
    began = time.monotonic()
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/metrics")
        answer = connection.getresponse()
        assert (answer.status, bool(answer.read())) == (200, True)
    return time.monotonic() - began


async def keep_scraping(port, begin_at, times):
    await asyncio.sleep(begin_at - time.monotonic())
    while True:
        times.append(await asyncio.to_thread(time_scrape, port))
        await asyncio.sleep(_SCRAPE_EVERY_S)


def players_of(case, recording, port, began, joining_s, hang):
    """With the rank that hangs each job."""
    nodes, chance = case.ranks // RANKS, random.Random(1)
    culprit = chance.randrange(nodes)
    reports = [recording.healthy, *(report for _, report in recording.stalled), recording.lasting]
    kinds = itertools.product((False, True), repeat=2)
    templates = {kind: [replay.template(r, case.ranks, *kind) for r in reports] for kind in kinds}
    players = []
    for job in range(case.jobs):
        heard = asyncio.Event()
        for node in range(nodes):
            late = chance.uniform(0, _TICK_S)
            moments = [hang + late + offset for offset, _ in recording.stalled]
            moments *= job < case.hung
            begin_at = began + chance.uniform(0, joining_s)
            own = templates[node == culprit, node * RANKS < RANKS_TIMED]
            place = f"job-{job}", node, job * nodes + node, own
            players.append(replay.play_node(port, *place, moments, begin_at, heard))
        first_poll_at = began + joining_s + 2 + chance.uniform(0, max(1, case.jobs / 100))
        players.append(follow(port, f"job-{job}", first_poll_at, heard))
    return players, culprit * RANKS + SHORT


def check_pages(case, inbox, verdict):
    """Returns the moment of each job's proof."""
    proofs = [post for post in inbox.taken if _PROOF in post.body]
    pages = {post.json["job"]["id"]: post for post in reversed(proofs)}.values()
    verdicts = {(p.json["incident"]["kind"], *p.json["incident"]["ranks"]) for p in pages}
    assert verdicts == {verdict}, str(verdicts)[:500]
    firings = sum(post.json["event"] == "firing" for post in inbox.taken)
    assert len(pages) == firings == case.hung, f"{firings} pages, {len(pages)} proven"
    return [page.at for page in pages]


async def play(case, recording, server, inbox):
    joining_s = max(2, case.jobs / 100, case.jobs * case.ranks / RANKS / 400)
    healthy_s = max(10, joining_s)
    began = time.monotonic()
    hang = began + joining_s + 5 + healthy_s
    players, culprit = players_of(case, recording, server.port, began, joining_s, hang)
    process, scrapes, proofs = psutil.Process(server.process.pid), [], []
    players.append(keep_scraping(server.port, hang - healthy_s + 1, scrapes))

    def cpu_s():
        return sum(process.cpu_times()[:2])

    def answer(post):
        if _PROOF in post.body:
            proofs.append(cpu_s())
        return 200, {}, ""

    inbox.answer = answer
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(player) for player in players]
        await asyncio.sleep(hang - healthy_s - time.monotonic())
        joined_cpu_s = cpu_s()
        await asyncio.sleep(hang - time.monotonic())
        hang_cpu_s = cpu_s()
        assert not inbox.taken, f"a page before the hang: {inbox.taken[0].body[:1500]}"
        while len(proofs) < case.hung and time.monotonic() < hang + _PAGES_AWAITED_S:
            await asyncio.sleep(0.1)
        await asyncio.sleep(_HUNG_S)
        for task in tasks:
            task.cancel()

    status = Path(f"/proc/{process.pid}/status").read_text()
    return Result(
        delays=[at - hang for at in check_pages(case, inbox, (recording.kind, culprit))],
        stall_cpu_s=proofs[case.hung - 1] - hang_cpu_s,
        healthy_cpu=(hang_cpu_s - joined_cpu_s) / healthy_s,
        peak_mb=int(status.split("VmHWM:")[1].split()[0]) / 1000,
        scrapes=scrapes,
    )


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


def describe(case, result):
    return (
        f"{case.jobs:>4} x {case.ranks:<7}{case.hung:>5}{case.tensors:>8}"
        f"{max(result.delays):>11.1f} s ({case.target_s or '-':>2} s)"
        f"{statistics.median(result.delays):>6.1f} s{result.stall_cpu_s:>7.1f} s"
        f"{result.healthy_cpu:>13.0%}{result.peak_mb:>10.0f} MB"
        f"{statistics.median(result.scrapes):>14.2f} s{max(result.scrapes):>5.2f} s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    names = parser.parse_args().cases or CASES
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    print(
        "jobs x ranks   hung tensors  last page (target)  median  its CPU"
        "  healthy CPU  peak memory  scrape: median  worst  load"
    )
    recordings, is_met = {}, True
    with tempfile.TemporaryDirectory() as scratch:
        for name in names:
            case, folder = CASES[name], Path(scratch, name)
            kind = case.framework, case.tensors
            if kind not in recordings:
                recordings[kind] = replay.record(folder, *kind, 150 if case.tensors == 1 else 40)
            load = os.getloadavg()[0]
            result = measure(folder, case, recordings[kind])
            is_met &= result.meets(case)
            print(f"{describe(case, result)}{load:>6.1f}", flush=True)
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
