"""A Slack incoming webhook."""

import html
import re

from stallwatch_server.config.settings import SlackSettings
from stallwatch_server.document.headlines import Json, facts, headline
from stallwatch_server.paging.posting import HttpReceiver, encode
from stallwatch_server.paging.receiver import Message
from stallwatch_server.paging.wording import evidence_text, explanation

_HEADER, _SECTION, _FIELD = 150, 3000, 2000


def _escape(text: str, limit: int) -> str:
    escaped = html.escape(text, quote=False)
    if len(escaped) <= limit:
        return escaped
    return re.sub(r"&[a-z]*$", "", escaped[: limit - 1]) + "…"


def _plain(text: str, limit: int) -> Json:
    return {"type": "plain_text", "text": _escape(text, limit), "emoji": False}


def _blocks(message: Message, verdict: str) -> list[Json]:
    blocks: list[Json] = [{"type": "header", "text": _plain(verdict, _HEADER)}]
    incident = message.incident
    if message.event != "resolved":
        for text in filter(None, (evidence_text(message), explanation(message))):
            blocks.append({"type": "section", "text": _plain(text, _SECTION)})
        if fields := [_plain(f"{k}: {v}", _FIELD) for k, v in facts(message.job, incident)]:
            blocks.append({"type": "section", "fields": fields})
    if incident.command and incident.url:
        # Neither holds text from a job, other than its id.
        pointers = f"`{_escape(incident.command, 1000)}`  <{_escape(incident.url, 1000)}|Open>"
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": pointers}})
    return blocks


class Slack(HttpReceiver):
    gap_s = 1.0
    names_its_refusals = True

    def __init__(self, settings: SlackSettings) -> None:
        super().__init__(settings.ca_file)
        self._url = settings.url

    async def send(self, message: Message) -> None:
        verdict = headline(message.job, message.incident)
        if message.event == "updated":
            verdict = f"Update: {verdict}"
        payload = {"text": _escape(verdict, _SECTION), "blocks": _blocks(message, verdict)}
        await self.post(self._url.get_secret_value(), encode(payload))
