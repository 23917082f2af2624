"""The HTTP client that the commands share. Standard library only, so that it loads quickly."""

import http.client
import json
import ssl
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from stallwatch_agent.wire import munge
from stallwatch_agent.wire.backoff import backoff_s, seconds_in_header
from stallwatch_cli.errors import UserError
from stallwatch_server.config.network import is_local
from stallwatch_server.document.headlines import Json
from stallwatch_server.text.words import printable

DEFAULT_SERVER = "http://127.0.0.1:8642"
_TRIES = 3
_LONGEST_RETRY_AFTER_S = 6
_LARGEST_ANSWER = 512 * 2**20

T = TypeVar("T")


class ServerError(UserError):
    """``status`` is the HTTP status, or ``None`` where no stallwatch server answered."""

    def __init__(
        self,
        message: str,
        status: int | None = None,
        challenge: str = "",
        retry_after_s: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.challenge = challenge
        self.retry_after_s = retry_after_s

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status == 429 or self.status >= 500


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """A redirect would carry the token to another host."""

    def redirect_request(self, *arguments: Any, **options: Any) -> None:
        return None


def server_url(text: str) -> str:
    """A base URL from what a user types, which may lack the scheme."""
    url = (text if "://" in text else f"http://{text}").strip().rstrip("/")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or "@" in parts.netloc or parts.query or not url.isascii() or " " in url:
        raise UserError("--server takes an address such as http://monitor:8642, with no password")
    return url


def _munge_authorization() -> str:
    try:
        return munge.authorization()
    except ValueError as error:
        reason = f"the server asks who you are, and munge failed ({printable(str(error))})"
        raise ServerError(f"{reason}. Pass --token-file.", 401) from None


class Client:
    def __init__(
        self,
        url: str,
        token: str | None = None,
        ca_file: Path | str | None = None,
        timeout: float = 10.0,
        headers: dict[str, str] | None = None,
    ) -> None:
        self.url = server_url(url)
        if token and not (token.isascii() and token.isprintable()):
            raise UserError("the token holds characters that no token has: copy it again")
        self._token = token
        self._timeout = timeout
        self._headers = {"Content-Type": "application/json", **(headers or {})}
        self._uses_munge = False
        self.poll_after_s = 0.0
        """The pause that a server with many jobs has asked for."""
        handlers: list[urllib.request.BaseHandler] = [_NoRedirects()]
        if urllib.request.getproxies() and is_local(urlsplit(self.url).hostname or ""):
            handlers.append(urllib.request.ProxyHandler({}))
        if ca_file:
            try:
                context = ssl.create_default_context(cafile=ca_file)
            except OSError as error:
                raise UserError(f"--ca-file: cannot use {ca_file}: {error.strerror}") from None
            handlers.append(urllib.request.HTTPSHandler(context=context))
        self._opener = urllib.request.build_opener(*handlers)

    def get(self, path: str) -> Json:
        return self.request("GET", path)

    def ask(
        self, method: str, path: str, decode: Callable[[str], T], body: Json | None = None
    ) -> T:
        try:
            return decode(json.dumps(self.request(method, path, body)))
        except ValueError:
            raise ServerError(f"{self.url} does not answer like a stallwatch server") from None

    def post(self, path: str, body: Json | None = None) -> Json:
        return self.request("POST", path, body or {})

    def job_tokens(self, job_id: str, claim: Json | None = None) -> Json:
        """Claim a job. ``report_token`` and ``read_token`` are empty where none are needed."""
        return self.post(f"/api/v1/jobs/{job_id}/token", claim)

    def request(self, method: str, path: str, body: Json | None = None) -> Json:
        for failures in range(1, _TRIES):
            try:
                return self._send(method, path, body)
            except ServerError as error:
                if error.status == 429 and error.retry_after_s <= _LONGEST_RETRY_AFTER_S:
                    time.sleep(backoff_s(failures, error.retry_after_s))
                elif "munge" in error.challenge.lower() and not (self._token or self._uses_munge):
                    self._uses_munge = True
                else:
                    raise
        return self._send(method, path, body)

    def _send(self, method: str, path: str, body: Json | None) -> Json:
        headers = dict(self._headers)
        if self._token:
            headers["Authorization"] = f"Bearer {self._token}"
        elif self._uses_munge:
            headers["Authorization"] = _munge_authorization()
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        try:
            with self._opener.open(request, timeout=self._timeout) as response:
                answer = _parse(response.read(_LARGEST_ANSWER))
                self.poll_after_s = min(seconds_in_header(response.headers["Poll-After"]), 999)
        except urllib.error.HTTPError as error:
            raise self._refusal(error) from None
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            raise self._unreachable(error) from None
        if answer is None:
            raise ServerError(f"{self.url} does not answer like a stallwatch server")
        return answer

    def _unreachable(self, error: Exception) -> ServerError:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = f"{cause.verify_message}. Name its certificate authority with --ca-file"
        else:
            reason = getattr(cause, "strerror", None) or str(cause)
        return ServerError(f"cannot reach {self.url}: {printable(reason)}")

    def _refusal(self, error: urllib.error.HTTPError) -> ServerError:
        try:
            with error:
                detail = (_parse(error.read(65536)) or {}).get("detail")
        except (OSError, http.client.HTTPException):
            detail = None
        message = f"{self.url} answered {error.code}: {printable(str(detail or error.reason))}"
        if error.code == 401 and not self._token:
            message += ". Pass --token-file, or set STALLWATCH_TOKEN"
        pause_s = seconds_in_header(error.headers["Retry-After"])
        return ServerError(message, error.code, error.headers.get("WWW-Authenticate", ""), pause_s)


def _parse(body: bytes) -> Json | None:
    try:
        value = json.loads(body)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None
