"""What every receiver has in common: one attempt, and one kind of error."""

import asyncio
from abc import ABC, abstractmethod
from datetime import datetime
from typing import ClassVar

from stallwatch_server.config.errors import SetupError
from stallwatch_server.config.settings import ReceiverSettings, Settings
from stallwatch_server.document.model import Event, Incident, JobSummary, Model

_ATTEMPT_S = 30.0
A_FEW_TRIES = 9
"""Over about two minutes: a proxy refuses like this while what is behind it is restarted."""


class Message(Model):
    """One event for one receiver. A stored format."""

    id: str
    """The same on every attempt, and after a restart."""
    receiver: str
    event: Event
    job: JobSummary
    incident: Incident
    created_at: datetime

    @classmethod
    def of(
        cls, name: str, event: Event, suffix: str, job: JobSummary, incident: Incident, at: datetime
    ) -> "Message":
        return cls(
            id=f"{incident.id}-{suffix}",
            receiver=name,
            event=event,
            job=job.model_copy(),
            incident=incident.model_copy(update={"deliveries": []}),
            created_at=at,
        )


class DeliveryError(Exception):
    """The message is shown to users, so it holds no address or secret.

    ``tries`` is how many attempts are worth making in all, or ``None`` for as many as it takes.
    """

    def __init__(
        self, reason: str, *, tries: int | None = None, retry_after: float | None = None
    ) -> None:
        super().__init__(reason)
        self.tries = tries
        self.retry_after = retry_after


class Receiver(ABC):
    events: ClassVar[tuple[Event, ...]] = ("firing", "updated", "resolved")
    gap_s: ClassVar[float] = 0.0
    """The service's own rate limit."""
    at_once: ClassVar[int] = 1
    """How many messages may be on their way together, each about another job."""
    repeat_s: ClassVar[float | None] = None
    """It forgets what it is not told again."""

    is_personal = False
    """Each user's messages go to another person."""

    @abstractmethod
    async def send(self, message: Message) -> None:
        """Make one attempt. Raises ``DeliveryError``."""

    @abstractmethod
    async def close(self) -> None: ...


async def attempt(receiver: Receiver, message: Message) -> DeliveryError | None:
    try:
        async with asyncio.timeout(_ATTEMPT_S):
            await receiver.send(message)
    except DeliveryError as error:
        return error
    except TimeoutError:
        return DeliveryError(f"it did not finish answering within {_ATTEMPT_S:.0f} s")
    except Exception as error:
        # Its text may quote the address, which is a secret.
        return DeliveryError(f"sending raised {type(error).__name__}")
    return None


def make_receivers(settings: Settings) -> dict[str, Receiver]:
    receivers = {}
    for name, receiver in settings.all_receivers.items():
        try:
            receivers[name] = _make(receiver)
        except OSError as error:
            raise SetupError(f"receivers.{name}.ca_file: {error.strerror}") from None
    return receivers


def _make(settings: ReceiverSettings) -> Receiver:
    """Imports only what is used, since an embedded server should start quickly."""
    match settings.type:
        case "webhook":
            from stallwatch_server.paging.webhook import Webhook

            return Webhook(settings)
        case "alertmanager":
            from stallwatch_server.paging.alertmanager import Alertmanager

            return Alertmanager(settings)
        case "slack":
            from stallwatch_server.paging.slack import Slack

            return Slack(settings)
        case "pagerduty":
            from stallwatch_server.paging.pagerduty import PagerDuty

            return PagerDuty(settings)
        case "email":
            from stallwatch_server.paging.mail import Mail

            return Mail(settings)
