"""Posts JSON for the receivers that are reached over HTTP, and classifies their refusals."""

import re
import ssl
from datetime import datetime, timedelta
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import ClassVar

import httpx2
from pydantic_core import to_json

from stallwatch_server.config.clock import utc_now
from stallwatch_server.paging.http_client import TIMEOUT_S, HttpClient
from stallwatch_server.paging.receivers import DeliveryError, Receiver

_A_FEW_TRIES = 9
"""Over about two minutes: a proxy refuses like this while what is behind it is restarted."""
_TRY_AGAIN = (408, 425, 429)
_FINAL = (400, 410, 413, 422)
"""The message itself is refused, or the address is gone for good."""
_SKEW_IGNORED = timedelta(minutes=2)


def parse_retry_after(header: str) -> float | None:
    """Read seconds or a date as seconds from now."""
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
    """Word the innermost cause, which names no path or credential."""
    while (cause := error.__cause__ or error.__context__) and not isinstance(error, ssl.SSLError):
        error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message})"
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused"
    return f"it cannot be reached ({getattr(error, 'strerror', None) or type(error).__name__})"


async def _error_code(response: httpx2.Response) -> str:
    """Read a body such as ``invalid_payload``. Any other may echo the secret address."""
    async for chunk in response.aiter_raw():
        return f" {chunk.decode()}" if re.fullmatch(rb"[a-z]+(_[a-z]+){1,4}", chunk) else ""
    return ""


class HttpReceiver(Receiver):
    takes_any_date: ClassVar[bool] = False
    """The service accepts a message whose dates are wrong, and then drops it."""
    names_its_refusals: ClassVar[bool] = False
    """A refusal with a code, such as ``channel_not_found``, is its own and not a proxy's."""
    _skew: timedelta = timedelta()
    """How far its clock is ahead of this one, where that has mattered."""

    @cached_property
    def _client(self) -> HttpClient:
        return HttpClient(self.trust)

    def their_now(self) -> datetime:
        return utc_now() + self._skew

    async def post(self, url: str, payload: object, headers: dict[str, str] | None = None) -> None:
        """Send ``payload`` as JSON, or as it is if it is bytes. Raises ``DeliveryError``."""
        body = payload if isinstance(payload, bytes) else to_json(payload)
        headers = {"Content-Type": "application/json"} | (headers or {})
        try:
            client = await self._client.to(url)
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
                    tries=None if may_pass else 1 if is_final else _A_FEW_TRIES,
                    retry_after_s=parse_retry_after(response.headers.get("Retry-After", "")) or 0,
                )
        except httpx2.InvalidURL:
            raise DeliveryError("its address is not valid", tries=1) from None
        except httpx2.TimeoutException:
            raise DeliveryError(f"it did not answer within {TIMEOUT_S:.0f} s") from None
        except httpx2.HTTPError as error:
            raise DeliveryError(_describe(error)) from None

    def _adjust_skew(self, response: httpx2.Response) -> bool:
        skew = _from_now(response.headers.get("Date", ""))
        if skew is None or abs(skew - self._skew) < _SKEW_IGNORED:
            return False
        self._skew = skew if abs(skew) >= _SKEW_IGNORED else timedelta()
        return True
