"""Carries reports to the server on its own thread, so that a slow server delays no sample."""

import http.client
import os
import threading
import time
import zlib
from urllib.parse import urlsplit

import msgspec

from stallwatch_agent.sidecar.settings import Settings
from stallwatch_agent.wire import munge
from stallwatch_agent.wire.backoff import backoff_s, seconds_in_header
from stallwatch_agent.wire.report import Reply, Report

_TIMEOUT_S = 20.0
_COMPRESS_ABOVE = 16384
_LARGEST_REPLY = 65536


class _Unidentified(ValueError):
    """The server wants to know who calls, and would take MUNGE's word."""


class _Claim(msgspec.Struct):
    report_token: str


class Courier:
    """Reports are cumulative, so only the latest is ever worth sending."""

    def __init__(self, settings: Settings) -> None:
        self.reply = Reply()
        self.delivered = 0
        """The number of the last report that the server took."""
        self.problem: str | None = None
        self._paused_until = 0.0
        self._is_sending = False
        self._failures = 0
        self._retry_after_s = 0.0
        self._settings = settings
        self._token = settings.token
        self._url = urlsplit(settings.server)
        self._connection: http.client.HTTPConnection | None = None
        self._next: Report | None = None
        self._changed = threading.Condition()
        threading.Thread(target=self._run, name="courier", daemon=True).start()

    def is_due_to_retry(self) -> bool:
        is_idle = self._next is None and not self._is_sending
        return is_idle and time.monotonic() >= self._paused_until

    def send(self, report: Report) -> None:
        with self._changed:
            self._next = report
            self._changed.notify_all()

    def await_delivery(self, number: int, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: self.delivered >= number, timeout)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._next is not None)
                report, self._next, self._is_sending = self._next, None, True
            # One that was made while the one before was failing must not cut the pause short.
            if report is not None and (report.last or time.monotonic() >= self._paused_until):
                self._deliver(report)
            self._is_sending = False

    def _deliver(self, report: Report) -> None:
        was_connected, self._retry_after_s = self._connection is not None, 0.0
        try:
            reply = self._post(report)
        except (OSError, ValueError, http.client.HTTPException, msgspec.MsgspecError) as error:
            if self._connection is not None:
                self._connection.close()
            self._connection = None
            if was_connected and isinstance(error, ConnectionError):
                self._deliver(report)  # The server had closed an idle connection.
            else:
                # A report holds ages, so sending this one later would tell a lie.
                self._failures += 1
                pause_s = backoff_s(self._failures, self._retry_after_s)
                self._paused_until = time.monotonic() + pause_s
                self.problem = str(error) or type(error).__name__
            return
        with self._changed:
            self.reply, self.delivered, self.problem = reply, report.number, None
            self._failures = 0
            self._changed.notify_all()

    def _connect(self) -> http.client.HTTPConnection:
        """Never through a proxy: a job's HTTP_PROXY is meant for its downloads."""
        host, port = self._url.hostname or "", self._url.port
        if self._url.scheme != "https":
            return http.client.HTTPConnection(host, port, timeout=_TIMEOUT_S)
        import ssl

        context = ssl.create_default_context(cafile=self._settings.ca_file)
        return http.client.HTTPSConnection(host, port, timeout=_TIMEOUT_S, context=context)

    def _post(self, report: Report) -> Reply:
        body = msgspec.json.encode(report)
        if path := os.environ.get("STALLWATCH_RECORD"):
            with open(path, "ab", buffering=0) as recording:
                recording.write(b"[%.3f,%s]\n" % (time.monotonic(), body))
        headers = {"Content-Type": "application/json"}
        if len(body) > _COMPRESS_ABOVE:
            body, headers["Content-Encoding"] = zlib.compress(body, 1, wbits=31), "gzip"
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        try:
            return msgspec.json.decode(self._request("reports", body, headers), type=Reply)
        except _Unidentified:
            # Under a prolog nobody has claimed the job, so each sidecar does.
            answer = self._request("token", b"", {"Authorization": munge.authorization()})
            self._token = msgspec.json.decode(answer, type=_Claim).report_token
            headers["Authorization"] = f"Bearer {self._token}"
            return msgspec.json.decode(self._request("reports", body, headers), type=Reply)

    def _request(self, route: str, body: bytes, headers: dict[str, str]) -> bytes:
        self._connection = self._connection or self._connect()
        path = f"{self._url.path.rstrip('/')}/api/v1/jobs/{self._settings.job_id}/{route}"
        self._connection.request("POST", path, body, headers)
        response = self._connection.getresponse()
        answer = response.read(_LARGEST_REPLY)
        if response.status == 200:
            return answer
        self._retry_after_s = seconds_in_header(response.getheader("Retry-After"))
        offers_munge = "munge" in response.getheader("WWW-Authenticate", "").lower()
        refusal = _Unidentified if offers_munge and not self._token else ValueError
        detail = answer[:200].decode("utf-8", "replace")
        raise refusal(f"the server answered {response.status}: {detail}")
