"""Sends reports on a thread of its own, so that a slow server delays no sample."""

import logging
import os
import threading
import time

import msgspec

from stallwatch_agent.client import Client
from stallwatch_agent.errors import ServerError
from stallwatch_agent.sidecar.settings import Settings
from stallwatch_agent.wire.backoff import backoff_s
from stallwatch_agent.wire.log_file import swallowing
from stallwatch_agent.wire.report import Reply, Report

_log = logging.getLogger(__name__)
_decode = msgspec.json.Decoder(Reply).decode


class Sender:
    """Keeps only the latest report: reports are cumulative, and an old one's ages would lie."""

    def __init__(self, settings: Settings) -> None:
        self.reply = Reply()
        self.failures = 0
        """In a row."""
        self._job_id = settings.job_id
        url, ca_file = settings.options.server or "", settings.options.ca_file
        # It uses no proxy: a job's HTTP_PROXY is meant for its downloads.
        self._client = Client(
            url, settings.token, ca_file, 20.0, keeps_connection=True, largest_answer=65536
        )
        self._paused_until = 0.0
        self._next: Report | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="sender", daemon=True).start()

    def is_due_to_retry(self) -> bool:
        return self._next is None and time.monotonic() >= self._paused_until

    def send(self, report: Report) -> None:
        with self._changed:
            self._next = report
            self._changed.notify_all()

    def flush(self, timeout: float) -> None:
        """Wait until the latest report has been tried; only a moment if the server is failing."""
        with self._changed:
            if not self._changed.wait_for(lambda: self._next is None, 0.1):
                self._changed.wait_for(lambda: self._next is None or self.failures, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                report = self._changed.wait_for(lambda: self._next)
            # One that was made while the one before was failing must not cut the pause short.
            if report and (report.last or time.monotonic() >= self._paused_until):
                self._deliver(report)
            with self._changed:
                self._next = None if self._next is report else self._next
                self._changed.notify_all()

    def _deliver(self, report: Report) -> None:
        body = msgspec.json.encode(report)
        if path := os.environ.get("STALLWATCH_RECORD"):
            with swallowing(OSError, "cannot record a report"), open(path, "ab", 0) as recording:
                recording.write(b"[%.3f,%s]\n" % (time.monotonic(), body))
        try:
            self.reply = self._post(msgspec.Raw(body))
        except ServerError as error:
            _log.warning("a report was not delivered: %s", error, exc_info=True)
            pause_s = backoff_s(self.failures + 1, error.retry_after_s)
            self._paused_until, self.failures = time.monotonic() + pause_s, self.failures + 1
        else:
            if self.failures or report.number == 1:
                _log.info("report %d has reached %s", report.number, self._client.url)
            self.failures = 0

    def _post(self, body: msgspec.Raw) -> Reply:
        client, route = self._client, f"jobs/{self._job_id}/reports"
        if client.token or not client.uses_munge:
            try:
                return client.send("POST", route, _decode, body)
            except ServerError:
                if client.token or not client.uses_munge:
                    raise
        # Under a prolog nobody has claimed the job, so each sidecar does.
        client.token = client.claim(self._job_id).report_token
        return client.send("POST", route, _decode, body)
