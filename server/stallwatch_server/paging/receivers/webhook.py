"""The plain webhook, signed as Standard Webhooks."""

import base64
import hmac

from stallwatch_server.config.settings import SecretUrl, SigningSecret, signing_key
from stallwatch_server.paging.message import PageMessage
from stallwatch_server.paging.receivers._http import HttpReceiver


class WebhookReceiver(HttpReceiver):
    url: SecretUrl
    secret: SigningSecret | None = None

    at_once = 8

    async def send(self, message: PageMessage) -> None:
        parts = {"event", "job", "incident"}
        body = message.model_dump_json(include=parts, exclude={"incident": {"deliveries"}})
        sent_at = int(self.their_now().timestamp())
        headers = {"webhook-id": message.id, "webhook-timestamp": str(sent_at)}
        if self.secret:
            signed = f"{message.id}.{sent_at}.{body}".encode()
            signature = base64.b64encode(hmac.digest(signing_key(self.secret), signed, "sha256"))
            headers["webhook-signature"] = f"v1,{signature.decode()}"
        await self.post(self.url.get_secret_value(), body.encode(), headers)


RECEIVER = WebhookReceiver
