"""E-mail, through an SMTP relay."""

import ssl
from email.message import EmailMessage
from email.utils import format_datetime

import aiosmtplib

from stallwatch_server.config.settings import MAIL_ADDRESS, EmailSettings
from stallwatch_server.document.headlines import headline
from stallwatch_server.paging.receiver import DeliveryError, Message, Receiver
from stallwatch_server.paging.wording import full_text

_TIMEOUT_S = 10.0


class Mail(Receiver):
    def __init__(self, settings: EmailSettings) -> None:
        self._settings = settings
        self._trust = ssl.create_default_context(cafile=settings.ca_file)
        self.is_personal = any("{user}" in address for address in settings.to)
        self._unserved: dict[str, list[str]] = {}
        """By message, the recipients that are left after the relay has taken it for others."""

    async def send(self, message: Message) -> None:
        recipients = self._unserved.get(message.id) or self._recipients(message.job.user)
        refused = await self._hand_over(message, recipients)
        self._unserved.pop(message.id, None)
        if refused:
            is_final = min(refused.values()) >= 500
            if not is_final:
                self._unserved[message.id] = list(refused)
            named = ", ".join(f"{address} with {code}" for address, code in refused.items())
            raise DeliveryError(f"the relay refused {named}", tries=1 if is_final else None)

    async def _hand_over(self, message: Message, recipients: list[str]) -> dict[str, int]:
        """Returns the code for each recipient that was refused."""
        settings = self._settings
        try:
            refused, _ = await aiosmtplib.send(
                self._compose(message),
                recipients=recipients,
                hostname=settings.host,
                port=settings.port,
                username=settings.username,
                password=settings.password.get_secret_value() if settings.password else None,
                use_tls=settings.tls == "implicit",
                start_tls=settings.tls == "starttls",
                tls_context=self._trust,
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

    async def close(self) -> None:
        """Each mail has a connection of its own."""

    def _recipients(self, user: str) -> list[str]:
        addresses = (template.replace("{user}", user) for template in self._settings.to)
        valid = [address for address in addresses if MAIL_ADDRESS.fullmatch(address)]
        if not valid:
            raise DeliveryError("the job's user does not make a mail address", tries=1)
        return valid

    def _compose(self, message: Message) -> EmailMessage:
        domain = self._settings.sender.partition("@")[2]
        verdict = headline(message.job, message.incident)
        mail = EmailMessage()
        mail["From"] = self._settings.sender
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
