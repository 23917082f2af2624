"""The part that all receivers reached over HTTP share."""

import asyncio
import json
import re
import ssl
import urllib.request
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import ClassVar

import httpx2

from stallwatch_server.config.clock import utc_now
from stallwatch_server.config.network import is_local
from stallwatch_server.paging.receiver import A_FEW_TRIES, DeliveryError, Receiver

_TIMEOUT_S = 10.0
_TRY_AGAIN = (408, 425, 429)
_FINAL = (400, 410, 413, 422)
"""The message itself is refused, or the address is gone for good."""
_SKEW_IGNORED = timedelta(minutes=2)


def encode(payload: object) -> bytes:
    return json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode()


def parse_retry_after(header: str) -> float | None:
    """Seconds, or a date."""
    if re.fullmatch(r"[0-9]{1,9}(\.[0-9]+)?", header.strip()):
        return float(header)
    ahead = _from_now(header)
    return None if ahead is None else max(0.0, ahead.total_seconds())


def _from_now(date: str) -> timedelta | None:
    try:
        return parsedate_to_datetime(date) - utc_now()
    except (TypeError, ValueError, OverflowError):
        return None


def _describe(error: BaseException) -> str:
    """The innermost cause, which names no path or credential."""
    while (cause := error.__cause__ or error.__context__) and not isinstance(error, ssl.SSLError):
        error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return f"it cannot be reached ({getattr(error, 'strerror', None) or type(error).__name__})"


async def _error_code(response: httpx2.Response) -> str:
    """A body such as ``invalid_payload``. Any other may echo the secret address."""
    async for chunk in response.aiter_raw():
        return f" {chunk.decode()}" if re.fullmatch(rb"[a-z]+(_[a-z]+){1,4}", chunk) else ""
    return ""


class HttpReceiver(Receiver):
    takes_any_date: ClassVar[bool] = False
    """It says nothing against a message whose dates are wrong, and then drops it."""

    names_its_refusals: ClassVar[bool] = False
    """A refusal with a code, such as ``channel_not_found``, is its own and not a proxy's."""

    def __init__(self, ca_file: Path | None) -> None:
        self._trust = ssl.create_default_context(cafile=ca_file) if ca_file else True
        self._clients: dict[bool, httpx2.AsyncClient] = {}
        self.skew = timedelta()
        """How far its clock is ahead of this one, where that has mattered."""

    def their_now(self) -> datetime:
        return utc_now() + self.skew

    async def post(self, url: str, body: bytes, headers: dict[str, str] | None = None) -> None:
        headers = {"Content-Type": "application/json", "User-Agent": "stallwatch"} | (headers or {})
        try:
            client = await self._client(url)
            async with client.stream("POST", url, content=body, headers=headers) as response:
                if response.is_success:
                    if self.takes_any_date:
                        self._adjust_skew(response)
                    return
                was_misdated = self._adjust_skew(response)
                status, code = response.status_code, await _error_code(response)
                may_pass = status >= 500 or status in _TRY_AGAIN or was_misdated
                is_final = status in _FINAL or (self.names_its_refusals and bool(code))
                raise DeliveryError(
                    f"it answered {status}{code}",
                    tries=None if may_pass else 1 if is_final else A_FEW_TRIES,
                    retry_after=parse_retry_after(response.headers.get("Retry-After", "")),
                )
        except httpx2.InvalidURL:
            raise DeliveryError("its address is not valid", tries=1) from None
        except httpx2.TimeoutException:
            raise DeliveryError(f"it did not answer within {_TIMEOUT_S:.0f} s") from None
        except httpx2.HTTPError as error:
            raise DeliveryError(_describe(error)) from None

    async def close(self) -> None:
        for client in self._clients.values():
            await client.aclose()

    def _adjust_skew(self, response: httpx2.Response) -> bool:
        skew = _from_now(response.headers.get("Date", ""))
        if skew is None or abs(skew - self.skew) < _SKEW_IGNORED:
            return False
        self.skew = skew if abs(skew) >= _SKEW_IGNORED else timedelta()
        return True

    async def _client(self, url: str) -> httpx2.AsyncClient:
        proxied = bool(urllib.request.getproxies())
        proxied = proxied and not await asyncio.to_thread(is_local, httpx2.URL(url).host)
        if proxied not in self._clients:
            # With a transport of its own, a client ignores the proxy variables.
            direct = None if proxied else httpx2.AsyncHTTPTransport(verify=self._trust)
            self._clients[proxied] = httpx2.AsyncClient(
                verify=self._trust, timeout=_TIMEOUT_S, transport=direct
            )
        return self._clients[proxied]
