"""The HTTP client of the commands and the sidecar. It follows no redirect, to keep its token.

It is built on ``http.client``, since every node loads it and httpx would take twice as long.
"""

import base64
import functools
import http.client
import ssl
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import unquote, urlsplit

import msgspec

from stallwatch_agent.errors import ServerError, UserError
from stallwatch_agent.wire import munge
from stallwatch_agent.wire.backoff import backoff_s, seconds_in_header

T = TypeVar("T")

_TRIES = 3
_LONGEST_RETRY_AFTER_S = 6
_COMPRESS_ABOVE = 16384


class JobTokens(msgspec.Struct):
    """Empty where the server needs none."""

    report_token: str = ""
    read_token: str = ""


class _Refusal(msgspec.Struct):
    detail: object


@dataclass(repr=False)
class Client:
    url: str
    token: str | None = None
    ca_file: str | None = None
    timeout_s: float = 10.0
    proxy: str | None = None
    keeps_connection: bool = False
    """Only one thread may use a client that does."""
    largest_answer: int = 512 * 2**20
    headers: dict[str, str] = field(default_factory=dict)
    uses_munge: bool = False
    """Set once the server has offered to take MUNGE's word for a caller without a token."""
    poll_after_s: float = 0.0
    """The pause that a server with many jobs has asked for."""
    _idle: http.client.HTTPConnection | None = None

    def __post_init__(self) -> None:
        if self.token and not (self.token.isascii() and self.token.isprintable()):
            raise UserError("the token holds characters that no token has: copy it again")

    @functools.cached_property
    def trust(self) -> ssl.SSLContext:
        try:
            return ssl.create_default_context(cafile=self.ca_file)
        except OSError as error:
            raise ServerError(f"--ca-file: cannot use {self.ca_file}: {error.strerror}") from None

    def claim(self, job_id: str, **claim: object) -> JobTokens:
        """Claim a job id, and get tokens that are good for that job alone."""
        decode = msgspec.json.Decoder(JobTokens).decode
        return self.ask("POST", f"jobs/{job_id}/token", decode, claim)

    def ask(self, method: str, route: str, decode: Callable[[bytes], T], body: object = None) -> T:
        """Send a request, and send it again if the server wants a short pause or MUNGE."""
        for failures in range(1, _TRIES):
            had_munge = self.uses_munge
            try:
                return self.send(method, route, decode, body)
            except ServerError as error:
                if error.status == 429 and error.retry_after_s <= _LONGEST_RETRY_AFTER_S:
                    time.sleep(backoff_s(failures, error.retry_after_s))
                elif self.uses_munge == had_munge:
                    raise
        return self.send(method, route, decode, body)

    def send(self, method: str, route: str, decode: Callable[[bytes], T], body: object) -> T:
        """Make one attempt at a route below ``/api/v1/``. Raises ``ServerError``."""
        try:
            response, answer = self._exchange(method, route, body)
        except ssl.SSLCertVerificationError as error:
            reason = f"{error.verify_message}. Name its certificate authority with --ca-file"
            raise ServerError(f"cannot reach {self.url}: {reason}") from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "strerror", None) or str(error)
            raise ServerError(f"cannot reach {self.url}: {reason}") from error
        if response.status >= 300:
            raise self._refusal(response, answer)
        self.poll_after_s = min(seconds_in_header(response.headers["Poll-After"]), 999)
        try:
            return decode(answer)
        except (ValueError, RecursionError):
            raise ServerError(f"{self.url} does not answer like a stallwatch server") from None

    def _exchange(
        self, method: str, route: str, body: object
    ) -> tuple[http.client.HTTPResponse, bytes]:
        headers = {"Content-Type": "application/json", **self.headers}
        if self.token or self.uses_munge:
            headers["Authorization"] = f"Bearer {self.token}" if self.token else _credential()
        content = None if body is None else msgspec.json.encode(body)
        if content and len(content) > _COMPRESS_ABOVE:
            content, headers["Content-Encoding"] = zlib.compress(content, 1, wbits=31), "gzip"
        base = urlsplit(self.url).path
        if self.proxy and self.url.startswith("http:"):
            base, headers = self.url, headers | self._proxy_headers()
        idle, self._idle = self._idle, None
        connection = idle or self._connect()
        try:
            connection.request(method, f"{base}/api/v1/{route}", content, headers)
            response = connection.getresponse()
            answer = response.read(self.largest_answer)
            if self.keeps_connection and response.isclosed():
                self._idle = connection
            return response, answer
        except (ConnectionError, ssl.SSLEOFError):
            if idle is None:
                raise
        finally:
            if self._idle is None:
                connection.close()
        return self._exchange(method, route, body)  # The server had closed the idle connection.

    def _connect(self) -> http.client.HTTPConnection:
        server, first_hop = urlsplit(self.url), urlsplit(self.proxy or self.url)
        address = first_hop.netloc.rpartition("@")[2]
        if server.scheme != "https":
            return http.client.HTTPConnection(address, timeout=self.timeout_s)
        secure = http.client.HTTPSConnection(address, timeout=self.timeout_s, context=self.trust)
        if self.proxy:
            secure.set_tunnel(server.netloc, headers=self._proxy_headers())
        return secure

    def _proxy_headers(self) -> dict[str, str]:
        login = unquote(urlsplit(self.proxy or "").netloc.rpartition("@")[0]).encode()
        return {"Proxy-Authorization": f"Basic {base64.b64encode(login).decode()}"} if login else {}

    def _refusal(self, response: http.client.HTTPResponse, answer: bytes) -> ServerError:
        try:
            detail = msgspec.json.decode(answer, type=_Refusal).detail
        except (ValueError, RecursionError):
            detail = response.reason
        message = f"{self.url} answered {response.status}: {detail!s:.2000}"
        if response.status == 401 and not self.token:
            self.uses_munge = "munge" in response.getheader("WWW-Authenticate", "").lower()
            message += ". Pass --token-file, or set STALLWATCH_TOKEN"
        pause_s = seconds_in_header(response.headers["Retry-After"])
        return ServerError(message, response.status, pause_s)


def _credential() -> str:
    try:
        return munge.authorization()
    except ValueError as error:
        reason = f"the server asks who you are, and munge failed ({error})"
        raise ServerError(f"{reason}. Pass --token-file.", 401) from None
