"""E-mail, through an SMTP relay."""

import re
from email.message import EmailMessage
from email.utils import format_datetime
from typing import Annotated, Literal

import aiosmtplib
from pydantic import AfterValidator, Field, PrivateAttr, SecretStr

from stallwatch_server.config.settings import OneOrMore
from stallwatch_server.document.headlines import headline
from stallwatch_server.paging.message import PageMessage, full_text
from stallwatch_server.paging.receivers import DeliveryError, Receiver

_TIMEOUT_S = 10.0
_is_address = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._+-]*@[A-Za-z0-9][A-Za-z0-9.-]*").fullmatch


def _check_address(address: str) -> str:
    if not _is_address(address.replace("{user}", "user")):
        raise ValueError("should be a mail address such as ops@example.org or {user}@example.org")
    return address


class EmailReceiver(Receiver):
    to: Annotated[OneOrMore[Annotated[str, AfterValidator(_check_address)]], Field(min_length=1)]
    sender: Annotated[str, AfterValidator(_check_address)]
    host: str = "localhost"
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    tls: Literal["starttls", "implicit", "none"] = "starttls"
    username: str | None = None
    password: SecretStr | None = None

    _unserved: dict[str, list[str]] = PrivateAttr(default={})
    """By message, the recipients that are left after the relay has taken it for others."""

    @property
    def is_personal(self) -> bool:
        return super().is_personal or any("{user}" in address for address in self.to)

    async def send(self, message: PageMessage) -> None:
        recipients = self._unserved.get(message.id) or self._recipients(message.job.user)
        refused = await self._hand_over(message, recipients)
        self._unserved.pop(message.id, None)
        if refused:
            is_final = min(refused.values()) >= 500
            if not is_final:
                self._unserved[message.id] = list(refused)
            named = ", ".join(f"{address} with {code}" for address, code in refused.items())
            raise DeliveryError(f"the relay refused {named}", tries=1 if is_final else None)

    async def _hand_over(self, message: PageMessage, recipients: list[str]) -> dict[str, int]:
        """Give the mail to the relay, and return the code of each recipient that it refused."""
        try:
            refused, _ = await aiosmtplib.send(
                self._compose(message),
                recipients=recipients,
                hostname=self.host,
                port=self.port,
                username=self.username,
                password=self.password.get_secret_value() if self.password else None,
                use_tls=self.tls == "implicit",
                start_tls=self.tls == "starttls",
                tls_context=self.trust,
                timeout=_TIMEOUT_S,
            )
        except aiosmtplib.SMTPRecipientsRefused as error:
            return {refusal.recipient: refusal.code for refusal in error.recipients}
        except aiosmtplib.SMTPResponseException as error:
            reason = f"the relay answered {error.code}"
            raise DeliveryError(reason, tries=1 if error.code >= 500 else None) from None
        except (aiosmtplib.SMTPException, OSError) as error:
            raise DeliveryError(f"the relay cannot be used ({error})") from None
        return {address: response.code for address, response in refused.items()}

    def _recipients(self, user: str) -> list[str]:
        addresses = (template.replace("{user}", user) for template in self.to)
        valid = list(filter(_is_address, addresses))
        if not valid:
            raise DeliveryError("the job's user does not make a mail address", tries=1)
        return valid

    def _compose(self, message: PageMessage) -> EmailMessage:
        domain = self.sender.partition("@")[2]
        verdict = headline(message.job, message.incident)
        mail = EmailMessage()
        mail["From"] = self.sender
        mail["To"] = ", ".join(self._recipients(message.job.user))
        mail["Subject"] = f"[stallwatch] {'Update: ' * (message.event == 'updated')}{verdict}"
        mail["Date"] = format_datetime(message.created_at)
        mail["Message-ID"] = f"<{message.id}@{domain}>"
        mail["Auto-Submitted"] = "auto-generated"
        if message.event != "firing":
            first = f"<{message.incident.id}-{message.incident.severity}@{domain}>"
            mail["In-Reply-To"] = mail["References"] = first
        mail.set_content(f"{verdict}\n\n{full_text(message)}\n", cte="quoted-printable")
        return mail


RECEIVER = EmailReceiver
