"""The plain webhook, signed as Standard Webhooks."""

from standardwebhooks import Webhook as Signer

from stallwatch_server.config.settings import WebhookSettings
from stallwatch_server.paging.posting import HttpReceiver
from stallwatch_server.paging.receiver import Message


class Webhook(HttpReceiver):
    at_once = 8

    def __init__(self, settings: WebhookSettings) -> None:
        super().__init__(settings.ca_file)
        self._url = settings.url
        self._signer = Signer(settings.secret.get_secret_value()) if settings.secret else None

    async def send(self, message: Message) -> None:
        body = message.model_dump_json(
            include={"event", "job", "incident"}, exclude={"incident": {"deliveries"}}
        ).encode()
        now = self.their_now()
        headers = {"webhook-id": message.id, "webhook-timestamp": str(int(now.timestamp()))}
        if self._signer:
            headers["webhook-signature"] = self._signer.sign(message.id, now, body.decode())
        await self.post(self._url.get_secret_value(), body, headers)
