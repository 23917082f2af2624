"""One module for each ``type`` of receiver. It names its class ``RECEIVER``."""

import asyncio
import logging
import ssl
import traceback
from abc import abstractmethod
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

from pydantic import Field

from stallwatch_server.config.log import is_news
from stallwatch_server.config.settings import OneOrMore, Section
from stallwatch_server.diagnosis.model import Severity
from stallwatch_server.document.model import Event, Incident, JobSummary, Kind
from stallwatch_server.paging.message import PageMessage

_log = logging.getLogger(__name__)
_ATTEMPT_S = 30.0


class DeliveryError(Exception):
    """A failed attempt. Users see its text, so that holds no address or secret.

    ``tries`` is how many attempts are worth making in all, or ``None`` for as many as it takes.
    """

    def __init__(self, reason: str, tries: int | None = None, retry_after_s: float = 0) -> None:
        super().__init__(reason)
        self.tries = tries
        self.retry_after_s = retry_after_s


class Receiver(Section):
    """Sends messages to one destination. Its fields are the keys of its table in the settings."""

    audience: Literal["all", "owner", "operators"] = "all"
    jobs: OneOrMore[str] = Field(default=[])
    users: OneOrMore[str] = Field(default=[])
    partitions: OneOrMore[str] = Field(default=[])
    accounts: OneOrMore[str] = Field(default=[])
    kinds: OneOrMore[Kind] = Field(default=[])
    severities: OneOrMore[Severity] = Field(default=["page"])
    ca_file: Path | None = None

    events: ClassVar[tuple[Event, ...]] = ("firing", "updated", "resolved")
    gap_s: ClassVar[float] = 0.0
    """The service's own rate limit."""
    at_once: ClassVar[int] = 1
    """How many messages may be on their way together, each about another job."""
    repeat_s: ClassVar[float] = 0.0
    """How often an open incident is sent again, to a service that forgets it otherwise."""

    @abstractmethod
    async def send(self, message: PageMessage) -> None:
        """Make one attempt. Raises ``DeliveryError``."""

    @cached_property
    def trust(self) -> ssl.SSLContext | None:
        return ssl.create_default_context(cafile=self.ca_file) if self.ca_file else None

    @property
    def is_personal(self) -> bool:
        """Whether each user's messages go to another person."""
        return self.audience == "owner"

    def matches(self, job: JobSummary, incident: Incident) -> bool:
        """Whether the incident passes its filters. An empty one passes all."""
        named = (
            (self.jobs, job.name),
            (self.users, job.user),
            (self.partitions, job.partition),
            (self.accounts, job.account),
            (self.kinds, incident.kind),
        )
        return incident.severity in self.severities and all(
            not patterns or any(fnmatchcase(value or "", pattern) for pattern in patterns)
            for patterns, value in named
        )

    async def attempt(self, message: PageMessage) -> DeliveryError | None:
        """Send within a deadline, and return what went wrong."""
        try:
            async with asyncio.timeout(_ATTEMPT_S):
                await self.send(message)
        except DeliveryError as error:
            return error
        except TimeoutError:
            return DeliveryError(f"it did not finish answering within {_ATTEMPT_S:.0f} s")
        except Exception as error:  # Its text may quote the address, which is a secret.
            reason = f"sending raised {type(error).__name__}"
            if is_news(message.receiver, reason):
                _log.debug("%s: %s", reason, "".join(traceback.format_tb(error.__traceback__)))
            return DeliveryError(reason)
        return None
