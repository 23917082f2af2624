"""E-mail, through an SMTP relay."""

import ssl
from email.message import EmailMessage
from email.utils import format_datetime

import aiosmtplib

from stallwatch_server.headlines import headline
from stallwatch_server.paging.receiver import DeliveryError, Message, Receiver
from stallwatch_server.paging.wording import full_text
from stallwatch_server.settings import MAIL_ADDRESS, EmailSettings

_TIMEOUT_S = 10.0


class Mail(Receiver):
    def __init__(self, settings: EmailSettings) -> None:
        self._settings = settings
        self._trust = ssl.create_default_context(cafile=settings.ca_file)

    async def send(self, message: Message) -> None:
        settings = self._settings
        try:
            await aiosmtplib.send(
                self._compose(message),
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
            codes = [refusal.code for refusal in error.recipients]
            reason = f"the relay refused every recipient with {min(codes)}"
            raise DeliveryError(reason, permanent=min(codes) >= 500) from None
        except aiosmtplib.SMTPResponseException as error:
            reason = f"the relay answered {error.code}"
            raise DeliveryError(reason, permanent=error.code >= 500) from None
        except (aiosmtplib.SMTPException, OSError) as error:
            raise DeliveryError(f"the relay cannot be used ({error})") from None

    async def close(self) -> None:
        """Each mail has a connection of its own."""

    def _recipients(self, user: str) -> list[str]:
        addresses = (template.replace("{user}", user) for template in self._settings.to)
        valid = [address for address in addresses if MAIL_ADDRESS.fullmatch(address)]
        if not valid:
            raise DeliveryError("the job's user does not make a mail address", permanent=True)
        return valid

    def _compose(self, message: Message) -> EmailMessage:
        domain = self._settings.sender.partition("@")[2]
        verdict = headline(message.job, message.incident)
        mail = EmailMessage()
        mail["From"] = self._settings.sender
        mail["To"] = ", ".join(self._recipients(message.job["user"]))
        mail["Subject"] = f"[stallwatch] {'Update: ' * (message.event == 'updated')}{verdict}"
        mail["Date"] = format_datetime(message.created_at)
        mail["Message-ID"] = f"<{message.id}@{domain}>"
        mail["Auto-Submitted"] = "auto-generated"
        if message.event != "firing":
            first = f"<{message.incident['id']}-{message.incident['severity']}@{domain}>"
            mail["In-Reply-To"] = mail["References"] = first
        mail.set_content(f"{verdict}\n\n{full_text(message)}\n", cte="quoted-printable")
        return mail
