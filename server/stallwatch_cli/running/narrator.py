"""Follows the job's document, tells the terminal what is new, and saves it."""

import contextlib
import sys
import threading
import time
from pathlib import Path

from stallwatch_agent.wire.backoff import backoff_s
from stallwatch_cli import figures, render
from stallwatch_cli.client import Client, ServerError
from stallwatch_cli.running.child import say
from stallwatch_cli.running.link import Link
from stallwatch_server.auth.leases import LEASE_HEADER
from stallwatch_server.document import saved
from stallwatch_server.document.model import Document, Incident, JobSummary
from stallwatch_server.text.words import counted, printable

_POLL_S = {"embedded": 0.25, "central": 1.0}
_CALM_POLL_S = 5.0
"""On a full node, the cost of a poll comes out of the training step."""
_CLOSE_LOOK_S = 2.0
_TIMEOUT_S = {"embedded": 30.0, "central": 4.0}
_SAVE_EVERY_S = 10.0
_PAGES_AWAITED_S = 3.0
_ALL_RANKS_AWAITED_S = 10.0
_FIRST_REPORT_AWAITED_S = 20.0
_HELD = {
    "silenced": "the page is silenced. See `stallwatch silence`.",
    "flapping": "the job has paged often in the last hour, so this stall has to last first.",
}


def _gist(incident: Incident) -> object:
    """What makes an incident worth printing again."""
    verdict = incident.kind, incident.severity, incident.certainty, incident.ranks
    return verdict, bool(incident.resolved_at)


class Narrator:
    def __init__(self, link: Link, job_id: str, save: Path | None) -> None:
        self.document: Document | None = None
        self.is_reachable = link.is_reachable
        self._link = link
        self._kind = "embedded" if link.is_embedded else "central"
        lease = {LEASE_HEADER: link.lease_secret} if link.lease_secret else {}
        self._client = Client(
            link.url, link.read_token, link.ca_file, _TIMEOUT_S[self._kind], lease
        )
        self._path = f"/api/v1/jobs/{job_id}"
        self._save_to = save
        self._color = sys.stderr is not None and render.wants_color(sys.stderr)
        self._said: set[str] = set() if link.is_reachable else {"server"}
        self._shown: dict[str, object] = {}
        self._saved: object = None
        self._saved_at = self._began = self._coverage_at = time.monotonic()
        self._coverage: object = None
        self._lock = threading.Lock()
        self._stop = threading.Event()
        self._alert = threading.Event()
        self._alerted_at = self._began
        self._is_running = self._has_announced = False
        self._failures = 0
        self._retry_after_s = 0.0
        threading.Thread(target=self._follow, name="narrator", daemon=True).start()

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            say(f"stallwatch: {printable(text)}")

    def look_closely(self) -> None:
        self._alerted_at = time.monotonic()
        self._alert.set()

    def _follow(self) -> None:
        while True:
            self._alert.clear()
            pause_s = max(_POLL_S[self._kind], self._client.poll_after_s)
            if self._failures:
                pause_s = max(pause_s, backoff_s(self._failures, self._retry_after_s))
            if self._is_calm():
                self._alert.wait(_CALM_POLL_S - pause_s)
            if self._stop.wait(pause_s):
                return
            self.catch_up()

    def _is_calm(self) -> bool:
        """By the server's word, and by that of this node's sidecar, which knows sooner."""
        is_alert = time.monotonic() - self._alerted_at < _CLOSE_LOOK_S
        return self._is_running and self._has_announced and not is_alert

    def catch_up(self, final: bool = False) -> None:
        self._is_running = False
        try:
            document = self._fetch("?ranks=false")
            self._failures = 0
            with self._lock:
                if final or not self._stop.is_set():
                    self._tell(document, final)
                    self._keep(document, final)
                    self._is_running = document.job.state == "running"
                    for line in figures.summary(self.document or document) if final else ():
                        self.say_once(line, line)
        except ServerError as error:
            self._failures = 0 if error.status == 404 else self._failures + 1
            self._retry_after_s = error.retry_after_s
            if final or not self._stop.is_set():
                self._explain(error)

    def _fetch(self, query: str = "") -> Document:
        return self._client.ask("GET", self._path + query, Document.model_validate_json)

    def save_evidence(self) -> None:
        """And give pages a moment to leave, since a scheduler ends this process with the job."""
        self._saved = None
        deadline = time.monotonic() + _PAGES_AWAITED_S
        while True:
            self.catch_up()
            incidents = self.document.incidents if self.document else []
            deliveries = [each for incident in incidents for each in incident.deliveries]
            is_pending = any(each.state == "pending" and not each.error for each in deliveries)
            if not is_pending or time.monotonic() > deadline:
                return
            time.sleep(0.1)

    def stop(self) -> None:
        self._stop.set()

    def finish(self) -> None:
        self.stop()
        if self.is_reachable:
            self.catch_up(final=True)

    def _explain(self, error: ServerError) -> None:
        self.is_reachable = error.status == 404
        if self._stop.is_set() and self.document is not None:
            return
        if error.status != 404:
            self.say_once("server", f"{error}. The job runs on, unwatched until that changes.")
        elif self.document is None and time.monotonic() - self._began > _FIRST_REPORT_AWAITED_S:
            self.say_once("server", "no report has reached the server. Try `stallwatch doctor`.")

    def _tell(self, document: Document, final: bool) -> None:
        self.document, self.is_reachable = document, True
        self._announce(document, final)
        for incident in document.incidents:
            gist, before = _gist(incident), self._shown.get(incident.id)
            if gist == before:
                continue
            self._shown[incident.id] = gist
            if incident.resolved_at:
                if incident.severity != "page" or (before is None and not final):
                    continue
                if before is None:
                    unresolved = incident.model_copy(update={"resolved_at": None})
                    say(render.render_incident(document, unresolved, self._color) + "\n")
                if incident.resolution in ("ended", "cancelled"):
                    continue
            elif self._is_routine(incident):
                continue
            ending = "" if incident.resolved_at else "\n"
            say(render.render_incident(document, incident, self._color) + ending)
        for incident in document.incidents:
            if held := _HELD.get(incident.held or ""):
                self.say_once(incident.id + held, f"nobody was paged: {held}")
        for reason in document.undelivered:
            self.say_once(reason, f"page not delivered: {reason}")

    def _is_routine(self, incident: Incident) -> bool:
        """A job may checkpoint or evaluate a thousand times, and once is enough to be told."""
        if (incident.kind, incident.severity) != ("slow_phase", "notice"):
            return False
        topic = f"working at {[line.where for line in incident.evidence[:1]]}"
        was_said = topic in self._said
        self._said.add(topic)
        return was_said

    def _announce(self, document: Document, final: bool) -> None:
        job, now = document.job, time.monotonic()
        coverage = (job.watched, job.world_size, job.frameworks)
        if coverage != self._coverage:
            self._coverage, self._coverage_at = coverage, now
            self._has_announced = False
        if not job.watched:
            if (
                final and job.state == "finished"
            ) or now - self._coverage_at > _FIRST_REPORT_AWAITED_S:
                self.say_once(
                    "no ranks",
                    "no rank has reported. If some have started, try `stallwatch doctor` "
                    "in place of the script.",
                )
            return
        is_whole = job.watched == job.world_size and bool(job.frameworks or job.steps)
        is_settled = now - self._coverage_at > _ALL_RANKS_AWAITED_S and job.state != "starting"
        is_settled |= final
        has_news = any(not incident.resolved_at for incident in document.incidents)
        if not (is_whole or is_settled or has_news):
            return
        if job.frameworks or job.world_size > 1:
            what = f"{job.watched} of {counted(job.world_size, 'rank')}"
            how = ", ".join(job.frameworks) or "no framework seen"
        else:
            what, how = "1 process", "no framework seen"
        verb, place = ("watched", "") if final else ("watching", f" at {self._page(job)}")
        self.say_once(what + how, f"{verb} {what} ({how}){place}")
        self._has_announced = True
        for note in job.not_watched:
            self.say_once(note, f"not watched: {note}")
        is_unheard = any("no report has arrived" in note for note in job.not_watched)
        if is_unheard and self._is_loopback() and is_settled:
            self.say_once(
                "loopback",
                "if those ranks are on other nodes, they cannot reach a server on loopback: "
                "pass --listen 0.0.0.0, or --server",
            )

    def _page(self, job: JobSummary) -> str:
        """A token is for the user's terminal, not for a log that others may read."""
        if self._link.read_token and sys.stderr is not None and sys.stderr.isatty():
            return render.page_link(self._link.url, job.id, self._link.read_token)
        return self._link.url

    def _is_loopback(self) -> bool:
        return self._link.is_embedded and self._link.is_loopback()

    def _keep(self, brief: Document, final: bool) -> None:
        job = brief.job
        incidents = [(_gist(each), each.paged_at) for each in brief.incidents]
        stacks = len({rank for stack in brief.stacks for rank in stack.ranks})
        gist = (job.state, job.watched, job.attempt, incidents, stacks)
        is_due = final or gist != self._saved or time.monotonic() - self._saved_at > _SAVE_EVERY_S
        if not is_due or not (self._save_to or self._link.is_embedded or final):
            return
        self.document = document = self._fetch()
        self._saved, self._saved_at = gist, time.monotonic()
        if self._link.is_embedded:
            with contextlib.suppress(OSError):
                saved.save_document(job.id, document.model_dump_json())
        if self._save_to:
            try:
                saved.write_atomically(self._save_to, document.model_dump_json(indent=1) + "\n")
            except OSError as error:
                self.say_once("save", f"cannot save {self._save_to}: {error.strerror}")
