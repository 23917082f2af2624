"""A made-up job that sends real reports, for testing the server without starting ranks."""

import contextlib
import itertools
import secrets
import threading

import httpx2
import msgspec

from stallwatch_agent.wire.ledger import Call, Group, Ledger, Site, Thread, Wait
from stallwatch_agent.wire.process import Blocker, Frame, Process, ThreadState
from stallwatch_agent.wire.report import VERSION, Ending, Failure, JobInfo, RankReport, Report
from stallwatch_agent.wire.times import Saved, Times

_IDLE_S = 300.0


class SimulatedJob:
    """It takes a step with each round of reports, until it is told to stall."""

    def __init__(self, hosts=("node-a", "node-b"), per_host=2, job_id=None, **info):
        self.id = job_id or f"job-{secrets.token_hex(4)}"
        self.info = JobInfo(**{"name": "train", "user": "alice"} | info)
        self.hosts = hosts
        self.where = "train.py:58"
        self.interval_s = 5.0
        self.steady = False
        self.launch = 0
        self.evidence = {}
        """Of each host's sources."""
        self.waited_s = {}
        """By rank, since it started."""
        self._earlier = {}
        self._per_host = per_host
        self._size = len(hosts) * per_host
        self._numbers = itertools.count(1)
        self._steps = 10
        self._state = "running", None

    def deadlock(self, rank=2):
        """That rank waits in a barrier, and the others in an allreduce."""
        self._state = "deadlock", rank

    def block(self, rank=2):
        """That rank has slept on a file for minutes, and the others wait for it."""
        self._state = "blocked", rank

    def crash(self, rank=2):
        """That rank has raised, and the others wait for it."""
        self._state = "raised", rank

    def recover(self):
        self._state = "running", None

    def launch_again(self):
        """As the next stage of a script. Sidecars go on reporting the ranks that have ended."""
        age_s = 9000 - 1000 * self.launch
        for number in range(self._size):
            ended = self._rank(number, "finished", None)
            ended = msgspec.structs.replace(ended, age_s=age_s, exited_s=age_s - 500)
            self._earlier.setdefault(number // self._per_host, []).append(ended)
        self.launch += 1

    def finish(self):
        self._state = "finished", None

    def reports(self):
        state, culprit = self._state
        self._steps += state == "running"
        return [self._report(node, state, culprit) for node in range(len(self.hosts))]

    def send(self, server, token=...):
        """One round. Returns the last answer."""
        for report in self.reports():
            body = msgspec.json.encode(report)
            answer = server.request("POST", f"/api/v1/jobs/{self.id}/reports", token, content=body)
        return answer

    @contextlib.contextmanager
    def reporting(self, server, token=...):
        """Keeps sending, as a sidecar does, whether or not the server is there."""
        assert (first := self.send(server, token)).status_code == 200, first.text
        stop = threading.Event()

        def keep_sending():
            while not stop.wait(0.2):
                with contextlib.suppress(httpx2.HTTPError):
                    self.send(server, token)

        thread = threading.Thread(target=keep_sending)
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join()

    def _report(self, node, state, culprit):
        numbers = range(node * self._per_host, (node + 1) * self._per_host)
        is_stalled = culprit is not None
        ledgers = [self._ledger("allreduce"), self._ledger({"deadlock": "barrier"}.get(state))]
        return Report(
            version=VERSION,
            job=self.info,
            node=f"node-{node}",
            host=self.hosts[node],
            sidecar=1,
            number=next(self._numbers),
            interval_s=self.interval_s,
            evidence=self.evidence.get(self.hosts[node], {}),
            last=state == "finished",
            ending=Ending(status=0) if state == "finished" else None,
            ranks=(*self._earlier.get(node, ()), *(self._rank(n, state, culprit) for n in numbers)),
            ledgers=tuple(msgspec.Raw(msgspec.json.encode(one)) for one in ledgers * is_stalled),
        )

    def _rank(self, number, state, culprit):
        fields = {}
        if state == "finished":
            fields = {"stage": "exited", "status": 0}
        elif culprit is not None:
            is_asleep = state == "blocked" and number == culprit
            quiet_s = _IDLE_S if state == "blocked" else 1.5
            fields = {
                "quiet_s": quiet_s,
                "silent_s": quiet_s,
                "ledger": int(number == culprit),
                "steady": self.steady,
                "waiting": not is_asleep,
                "process": self._process(number, is_asleep, quiet_s),
            }
            if state == "raised" and number == culprit:
                failure = Failure(type="KeyError", where=self.where, age_s=5)
                fields |= {"failure": failure, "stage": "finalizing", "waiting": False}
        return RankReport(
            rank=number,
            world_size=self._size,
            pid=4000 + number + 100 * self.launch,
            launch=f"launch-{self.launch}",
            framework="mpi4py",
            age_s=1000,
            progress=self._steps,
            steps=self._steps,
            operations=self._steps,
            step_source="optimizer",
            step_s=0.2,
            waited_s=self.waited_s.get(number, 0.0),
            checkpoint=Saved(path="/data/step-0.pt", age_s=600),
            times=Times(startup=1, training=self._steps * 0.002, steps=self._steps),
            **fields,
        )

    def _ledger(self, waits_in):
        """Of a rank that has made its steps, and then waits in that operation, if any."""

        def call(op, where, done):
            waits = op == waits_in
            site = Site(where=where)
            counts = {"submitted": done + waits, "pending": int(waits)}
            return Call(group=0, op=op, needs="all", site=site, blocking=True, **counts)

        calls = [call("allreduce", "train.py:44", self._steps)]
        if waits_in == "barrier":
            calls.append(call("barrier", self.where, 0))
        submitted, last = self._steps + bool(waits_in), len(calls) - 1
        world = Group(
            key="world",
            label="COMM_WORLD",
            pairing="order",
            members=((0, self._size, 1),),
            submitted=submitted,
            recent=(0, 0, 0, last),
        )
        waits = (Wait(call=last, number=submitted),) if waits_in else ()
        return Ledger(groups=(world,), calls=tuple(calls), threads=(Thread(waits=waits),))

    def _process(self, number, is_asleep, quiet_s):
        where, blocker = "train.py:44", None
        if is_asleep:
            where = self.where
            blocker = Blocker(kind="file", target="/data/shard", mount="/data (nfs4)")
        frame = Frame(where=where, function="main", user=True)
        main = ThreadState(main=True, stack=(frame,), blocker=blocker)
        return Process(pid=4000 + number, python=True, threads=(main,), seen_s=quiet_s)
