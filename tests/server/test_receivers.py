"""Each receiver against the real thing, or against the limits of the hosted service."""

import asyncio
import base64
import contextlib
import email
import email.policy
import json
import ssl
import subprocess
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import httpx2
import pytest
import standardwebhooks
import trustme
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

from stallwatch_server.config import clock
from stallwatch_server.config.settings import ServerSettings
from stallwatch_server.document.model import EvidenceLine, Incident, JobSummary
from stallwatch_server.paging.message import PageMessage
from stallwatch_server.paging.registry import make_receivers
from tests.support import receivers
from tests.support.server import Server, command, free_port
from tests.support.simulation import SimulatedJob
from tests.support.tools import program, wait_for

HOSTILE = "<!channel> <https://x|y> &amp;\r\nBcc: evil@example.org\x1b[2J\x00\u202e"
SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()


def hostile_message(event="firing", user="alice"):
    """Every text is as long and as nasty as a job can make it."""
    text, now = HOSTILE * 60, datetime.now(UTC)
    job = JobSummary(
        id="j" * 128, name=text, state="stalled", world_size=100_000, watched=100_000, user=user
    )
    job.scheduler_id = job.partition = text[:256]
    incident = Incident(
        id="0123456789abcdef",
        kind="blocked",
        severity="page",
        certainty="likely",
        ranks=list(range(0, 100_000, 2)),
        hosts=[f"{number}{text[:250]}" for number in range(1000)],
        waiting=[],
        summary=text,
        advice=text,
        evidence=[EvidenceLine(ranks=[rank], what=text, where=text) for rank in range(100)],
        opened_at=now,
    )
    return PageMessage.of("it", event, event, job, incident)


def send(message, **settings):
    receiver = make_receivers(ServerSettings(receivers={"it": settings}))["it"]
    return asyncio.run(receiver.attempt(message))


@pytest.fixture(scope="module")
def alertmanager(tmp_path_factory):
    executable = program("prometheus-alertmanager")
    folder, address = tmp_path_factory.mktemp("alertmanager"), f"127.0.0.1:{free_port()}"
    with receivers.Inbox() as inbox, httpx2.Client(trust_env=False) as client:
        config = {
            "route": {
                "receiver": "inbox",
                "group_by": ["incident"],
                "group_wait": "0s",
                "group_interval": "1s",
            },
            "receivers": [{"name": "inbox", "webhook_configs": [{"url": inbox.url}]}],
        }
        (folder / "config.yml").write_text(json.dumps(config))
        flags = {
            "config.file": folder / "config.yml",
            "storage.path": folder,
            "web.listen-address": address,
            "cluster.listen-address": "",
        }
        process = subprocess.Popen([executable, *(f"--{k}={v}" for k, v in flags.items())])

        def is_ready():
            with contextlib.suppress(httpx2.HTTPError):
                return client.get(f"http://{address}/-/ready").is_success

        try:
            wait_for(is_ready, "Alertmanager")
            yield f"http://{address}", inbox
        finally:
            process.kill()
            process.wait()


class Relay:
    """An SMTP server that insists on STARTTLS and a password."""

    def __init__(self, folder):
        self.mails = []
        self.verdict = "250 OK"
        authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert("127.0.0.1").configure_cert(context)
        authority.cert_pem.write_to_path(folder / "ca.pem")
        self.settings = {
            "type": "email",
            "host": "127.0.0.1",
            "port": free_port(),
            "ca_file": str(folder / "ca.pem"),
            "username": "stallwatch",
            "password": "correct horse",
            "sender": "stallwatch@example.org",
            "to": ["{user}@example.org"],
        }
        self.refusals = {}
        self.controller = Controller(
            self,
            hostname="127.0.0.1",
            port=self.settings["port"],
            server_hostname="relay",
            ready_timeout=60,
            tls_context=context,
            require_starttls=True,
            auth_required=True,
            authenticator=lambda *given: AuthResult(
                success=given[-1].password == b"correct horse", handled=False
            ),
        )

    async def handle_RCPT(self, server, session, envelope, address, options):
        if refusal := self.refusals.get(address):
            return refusal
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        mail = email.message_from_bytes(envelope.content, policy=email.policy.default)
        self.mails.append((envelope.rcpt_tos, mail))
        return self.verdict


@pytest.fixture
def relay(tmp_path):
    relay = Relay(tmp_path)
    relay.controller.start()
    yield relay
    relay.controller.stop()


def as_toml(**receivers):
    return "".join(
        f"[receivers.{name}]\n" + "".join(f"{k} = {json.dumps(v)}\n" for k, v in values.items())
        for name, values in receivers.items()
    )


def test_one_stall_reaches_all_five(tmp_path, inbox, relay, alertmanager):
    address, downstream = alertmanager
    job = SimulatedJob(scheduler_id="4711")

    def alerts():
        posted = [alert for post in downstream.taken for alert in post.json["alerts"]]
        return [alert for alert in posted if alert["labels"]["training_job"] == job.id]

    with receivers.Slack() as slack, receivers.PagerDuty() as pagerduty:
        config = 'public_url = "https://stallwatch.example.org"\n' + as_toml(
            hook={"type": "webhook", "url": inbox.url, "secret": SECRET},
            chat={"type": "slack", "url": slack.url},
            duty={"type": "pagerduty", "url": pagerduty.url, "routing_key": pagerduty.ROUTING_KEY},
            alerts={"type": "alertmanager", "urls": [f"http://127.0.0.1:{free_port()}", address]},
            mail=relay.settings,
        )
        with Server(tmp_path, config) as server, job.reporting(server):
            job.deadlock()
            page = inbox.await_event(job.id, "firing")
            wait_for(alerts, "Alertmanager to pass it on")
            assert command(tmp_path, "ack", job.id, "--server", server.url).returncode == 0
            job.recover()
            wait_for(lambda: alerts()[-1]["status"] == "resolved", "Alertmanager to resolve it")
            server.await_storage()
            [incident] = server.incidents(job.id)
            shown = server.log() + json.dumps(incident) + str(server.metrics())

    body = standardwebhooks.Webhook(SECRET).verify(page.body, page.headers)
    assert set(body) == {"event", "job", "incident"}
    assert (body["incident"]["ranks"], body["incident"]["hosts"]) == ([2], ["node-b"])
    assert inbox.events(job.id) == ["firing", "resolved"]
    assert [post.status for post in slack.attempts] == [200, 200]
    actions = [post.json["event_action"] for post in pagerduty.taken]
    assert actions == ["trigger", "acknowledge", "resolve"]
    assert list(pagerduty.alerts.values()) == ["resolve"]
    assert len({alert["fingerprint"] for alert in alerts()}) == 1
    (recipients, first), (_, second) = relay.mails
    assert recipients == ["alice@example.org"]
    assert second["In-Reply-To"] == first["Message-ID"]

    paste = f"stallwatch why {job.id} --server https://stallwatch.example.org"
    pages = [page.body, slack.taken[0].body, pagerduty.taken[0].body, alerts()[0]]
    for text in map(str, [*pages, first.get_content()]):
        for fact in ("4711", "alice", "node-b", "train.py:58", "heckpoint", paste):
            assert fact in text
    assert {delivery["state"] for delivery in incident["deliveries"]} == {"delivered"}
    for secret in ("secret-path", SECRET, pagerduty.ROUTING_KEY, "correct horse"):
        assert secret not in shown


def test_hostile_text_stays_text_in_slack():
    with receivers.Slack() as slack:
        assert send(hostile_message(), type="slack", url=slack.url) is None
    body = slack.taken[0].body.decode()
    assert not any(markup in body for markup in ("<", "mrkdwn", "\\u001b", "\u202e"))


def test_hostile_text_fits_pagerduty():
    with receivers.PagerDuty() as service:
        settings = {"url": service.url, "routing_key": service.ROUTING_KEY}
        assert send(hostile_message(), type="pagerduty", **settings) is None
        refusal = send(hostile_message(), type="pagerduty", **settings | {"routing_key": "wrong"})
    assert refusal.tries == 1


def test_hostile_text_is_taken_by_alertmanager(alertmanager):
    assert send(hostile_message(user=HOSTILE), type="alertmanager", urls=alertmanager[0]) is None


def test_alertmanager_pages_though_this_clock_is_slow(alertmanager, monkeypatch):
    address, downstream = alertmanager
    monkeypatch.setattr(clock, "time", SimpleNamespace(time=lambda: time.time() - 86400))
    assert send(hostile_message(user="late"), type="alertmanager", urls=address) is None
    wait_for(lambda: any(b'"late"' in post.body for post in downstream.taken), "the alert")


def test_hostile_text_adds_no_header_or_recipient_to_a_mail(relay):
    assert send(hostile_message(), **relay.settings) is None
    [(recipients, mail)] = relay.mails
    assert (recipients, mail["Bcc"]) == (["alice@example.org"], None)
    assert "\x1b" not in mail.get_content()
    for user in ("evil@example.com,alice", "a\r\nBcc: b", ""):
        assert send(hostile_message(user=user), **relay.settings).tries == 1
    assert len(relay.mails) == 1


def test_which_mail_errors_are_permanent(relay):
    assert send(hostile_message(), **relay.settings | {"password": "wrong"}).tries == 1
    assert send(hostile_message(), **relay.settings | {"port": free_port()}).tries is None
    assert "certificate" in str(send(hostile_message(), **relay.settings | {"ca_file": None}))
    for relay.verdict, tries in (("451 Later", None), ("554 Never", 1)):
        assert send(hostile_message(), **relay.settings).tries == tries


@pytest.mark.parametrize(
    ("status", "tries"),
    [(302, 9), (400, 1), (401, 9), (404, 9), (410, 1), (408, None), (429, None), (500, None)],
)
def test_how_often_an_http_error_is_tried(inbox, status, tries):
    inbox.answer = lambda post: (status, {"Location": inbox.url}, f"no route {inbox.url}")
    error = send(hostile_message(), type="webhook", url=inbox.url)
    assert (error.tries, len(inbox.attempts)) == (tries, 1)
    assert "secret-path" not in str(error)


def test_notify_test(tmp_path, inbox, relay):
    with receivers.Inbox() as gone:
        gone.answer = lambda post: (410, {}, "channel_is_archived")
        config = as_toml(mail=relay.settings, chat={"type": "slack", "url": gone.url})
        (tmp_path / "site.toml").write_text(config)
        arguments = ["--config", "site.toml", "--webhook", inbox.url, "--user", "bob"]
        done = command(tmp_path, "notify-test", *arguments)
    assert done.returncode == 1
    assert done.stdout.splitlines() == [
        "mail: paged, and resolved",
        "chat: failed: it answered 410 channel_is_archived",
        "webhook: paged, and resolved",
    ]
    assert inbox.events("notify-test") == ["firing", "resolved"]
    assert relay.mails[0][0] == ["bob@example.org"]


def test_a_recipient_that_was_refused_is_tried_again_alone(tmp_path, relay):
    relay.refusals = {"later@example.org": "451 Later", "gone@example.org": "550 Unknown"}
    mail = relay.settings | {"to": ["ops@example.org", *relay.refusals]}
    job = SimulatedJob()
    with Server(tmp_path, as_toml(mail=mail)) as server, job.reporting(server):
        job.deadlock()
        wait_for(lambda: relay.mails, "the first mail")
        del relay.refusals["later@example.org"]
        wait_for(lambda: server.metric("deliveries_total", result="failed"), "giving up")
        ((delivery,),) = [incident["deliveries"] for incident in server.incidents(job.id)]
    assert [to for to, _ in relay.mails] == [["ops@example.org"], ["later@example.org"]]
    assert delivery["error"] == "the relay refused gone@example.org with 550"


def test_a_page_after_its_notice_is_a_new_alert_to_pagerduty():
    notice = hostile_message()
    notice.incident.severity = "notice"
    with receivers.PagerDuty() as service:
        settings = {"type": "pagerduty", "url": service.url, "routing_key": service.ROUTING_KEY}
        settings["severities"] = ["page", "notice"]
        assert send(notice, **settings) is send(hostile_message(), **settings) is None
        assert list(service.alerts.values()) == ["trigger", "trigger"]
        assert send(hostile_message("resolved"), **settings) is None
        assert list(service.alerts.values()) == ["resolve", "resolve"]
