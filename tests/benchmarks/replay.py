"""Records the reports of a real job of 4 ranks, and replays them as any number of nodes of 8."""

import asyncio
import bisect
import copy
import gzip
import json
import re
import signal
import struct
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stallwatch_agent.wire.report import JobInfo, Report
from stallwatch_server.diagnosis.engine import diagnose
from stallwatch_server.diagnosis.model import Options
from stallwatch_server.jobs.state import JobState
from tests.support import jobs
from tests.support.receivers import Inbox

SCRIPT = Path(__file__).parent / "jobs/ends_unevenly.py"
RANKS, SHORT = 8, 2
_REAL_RANKS = 4
_RECORDED_S = 8
_ASKED_S = 5 * _RECORDED_S
"""A hung node reports five times as often as asked, so all that comes sooner brings news."""
_COMPRESS_ABOVE = 16384


@dataclass
class Recording:
    healthy: dict
    stalled: list[tuple[float, dict]]
    """Those that bring news, each with the time since the hang."""
    lasting: dict
    """What is repeated from then on."""
    kind: str
    """What the real job is diagnosed with."""


def _is_hung(report):
    ranks = report.get("ranks", [])
    return len(ranks) == _REAL_RANKS and all(r.get("steps") and "ledger" in r for r in ranks)


def _is_midway(report, steps):
    done = [rank.get("steps", 0) for rank in report["ranks"]]
    return len(done) == _REAL_RANKS and min(done) > 0 and max(done) < steps - 2


def _in_stride(report):
    """Without the pause that it may have caught, which replaying would make endless."""
    of_a_pause = ("ledger", "process", "quiet_s", "silent_s", "steady")
    ranks = [{k: v for k, v in rank.items() if k not in of_a_pause} for rank in report["ranks"]]
    return report | {"ranks": ranks, "ledgers": []}


def record(folder, framework, tensors, steps):
    heard = []

    def answer(post):
        is_packed = "content-encoding" in post.headers
        report = json.loads(gzip.decompress(post.body) if is_packed else post.body or "{}")
        if report.get("ranks"):
            heard.append((post.at, report))
        has_healthy = any(_is_midway(report, steps) for _, report in heard)
        return 200, {}, json.dumps({"interval_s": _ASKED_S if has_healthy else 1})

    def hung_at():
        at, report = heard[-1] if heard else (0, {})
        return _is_hung(report) and at - min(rank["silent_s"] for rank in report["ranks"])

    variables = {"STEPS": steps, "SHORT": SHORT, "TENSORS": tensors, "STALLWATCH_WEBHOOK": ""}
    with Inbox() as recorder:
        recorder.answer = answer
        options = ["--server", recorder.url]
        with jobs.start(folder, SCRIPT, framework, _REAL_RANKS, (), options, variables) as job:
            job.wait_for(lambda: hung_at() and heard[-1][0] > hung_at() + _RECORDED_S, "it", 600)
            hang, timeline = hung_at(), list(heard)
            job.signal_group(signal.SIGTERM)
            job.finish()
    state = JobState("real", msgspec.convert(timeline[0][1]["job"], JobInfo))
    for at, report in timeline:
        state.apply(msgspec.json.decode(json.dumps(report), type=Report), at)
    verdict = diagnose(state.views()[0], timeline[-1][0], Options()).findings[0]
    assert (verdict.certainty, verdict.ranks) == ("proven", (SHORT,)), verdict
    return Recording(
        _in_stride([report for _, report in timeline if _is_midway(report, steps)][-1]),
        [(at - hang, report) for at, report in timeline[:-1] if at > hang],
        timeline[-1][1],
        verdict.kind,
    )


def _resized(value, size, key=None):
    """With every mention of the world's size changed."""
    if isinstance(value, dict):
        return {name: _resized(inner, size, name) for name, inner in value.items()}
    if isinstance(value, list):
        return [_resized(inner, size, key) for inner in value]
    is_size = key in ("world_size", "size", "members", "groups") and value == _REAL_RANKS
    return size if is_size else value


class Template:
    """A report with blanks. What all nodes share is packed once, or the simulator would lag."""

    def __init__(self, shared, own):
        self._shared, self._own, self._checksum = shared, own, zlib.crc32(shared)
        packer = zlib.compressobj(1, wbits=31)
        self._packed = packer.compress(shared) + packer.flush(zlib.Z_FULL_FLUSH)

    def filled(self, values):
        """The body, and whether it is gzip."""
        own = self._own % values
        size = len(self._shared) + len(own)
        if size <= _COMPRESS_ABOVE:
            return self._shared + own, False
        trailer = struct.pack("<II", zlib.crc32(own, self._checksum), size)
        return self._packed + zlib.compress(own, 1, wbits=-15) + trailer, True


def template(report, size, has_culprit, is_timed):
    """Copies of the healthy ranks, reading other data, fill the node."""
    report = _resized(report, size)
    real = sorted(report["ranks"], key=lambda rank: rank["rank"])
    culprit = real.pop(SHORT)
    ranks = [real[place % len(real)] for place in range(RANKS)]
    if has_culprit:
        ranks[SHORT] = culprit
    ranks = [rank | {"pid": 10_000 + place} for place, rank in enumerate(ranks)]
    if not is_timed:
        ranks = [{key: value for key, value in rank.items() if key != "times"} for rank in ranks]
    used = sorted({rank["ledger"] for rank in ranks if "ledger" in rank})
    ledgers = json.dumps([report["ledgers"][index] for index in used], separators=(",", ":"))
    for key in ("ledgers", "ranks", "node", "host", "number", "interval_s"):
        report.pop(key, None)
    report |= {"node": "n<node>", "host": "h<host>", "number": "<number>", "interval_s": "<gap>"}
    report["ranks"] = [_placed(rank, place, used) for place, rank in enumerate(ranks)]
    text = json.dumps(report, separators=(",", ":")).replace("%", "%%")
    text = re.sub(r'"(\d*)<(number|gap|rank\d|salt\d)>"', r"\1%(\2)a", text)
    text = re.sub(r"<(node|host)>", r"%(\1)d", text)
    return Template(f'{{"ledgers":{ledgers},'.encode(), text[1:].encode())


def _placed(rank, place, ledgers):
    rank = copy.deepcopy(rank) | {"rank": f"<rank{place}>"}
    if ledgers:
        rank["ledger"] = ledgers.index(rank["ledger"])
    for loader in rank.get("data", {}).get("loaders", []):
        sums = loader.get("fingerprints", [])
        loader["fingerprints"] = [f"{one // 10**7 or 1}<salt{place}>" for one in sums]
    return rank


def blanks(node, host):
    """What fills a template, but for ``number`` and ``gap``."""
    values = {b"node": node, b"host": host}
    for place in range(RANKS):
        rank = node * RANKS + place
        values |= {b"rank%d" % place: rank, b"salt%d" % place: 10**6 + rank}
    return values


class Connection:
    """As little of an HTTP client as will do, since it shares the machine with the server."""

    @classmethod
    async def open(cls, port):
        self = cls()
        self._reader, self._writer = await asyncio.open_connection("127.0.0.1", port)
        return self

    async def request(self, line, body=b"", is_packed=False):
        head = b"%s HTTP/1.1\r\nHost: localhost\r\n" % line
        head += b"Content-Encoding: gzip\r\n" * is_packed
        self._writer.write(b"%sContent-Length: %d\r\n\r\n%s" % (head, len(body), body))
        head = await self._reader.readuntil(b"\r\n\r\n")
        answer = await self._reader.readexactly(int(re.search(rb"content-length: (\d+)", head)[1]))
        pause = re.search(rb"poll-after: (\d+)", head, re.IGNORECASE)
        self.poll_after_s = int(pause[1]) if pause else 0
        assert head.startswith(b"HTTP/1.1 200"), answer
        return answer

    def close(self):
        self._writer.close()


async def play_node(port, job_id, node, host, templates, moments, begin_at, heard):
    """As a sidecar does: news at once, else at the server's interval, and one at a time.

    ``templates[0]`` is the healthy report, ``templates[n + 1]`` is due at ``moments[n]``, and the
    last one follows those.
    """
    await asyncio.sleep(begin_at - time.monotonic())
    connection = await Connection.open(port)
    line = f"POST /api/v1/jobs/{job_id}/reports".encode()
    values, stage, number, asked_s = blanks(node, host), 0, 0, 5.0
    try:
        while True:
            now = time.monotonic()
            has_told_all = 0 < len(moments) <= stage
            stage, number = bisect.bisect(moments, now + 0.002) + has_told_all, number + 1
            interval_s = max(asked_s / 5, 1) if stage else asked_s
            body = templates[stage].filled(values | {b"number": number, b"gap": interval_s})
            asked_s = json.loads(await connection.request(line, *body)).get("interval_s", 5.0)
            heard.set()
            await asyncio.sleep(min(now + interval_s, *moments[stage:], 1e18) - time.monotonic())
    finally:
        connection.close()
