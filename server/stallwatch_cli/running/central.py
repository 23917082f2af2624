"""Links a job to a central server, also to one that is away when the job begins."""

import itertools
import secrets
import threading
import time

from stallwatch_agent.wire.backoff import backoff_s
from stallwatch_cli import local_jobs
from stallwatch_cli.client import Client, ServerError
from stallwatch_cli.running.child import say
from stallwatch_cli.running.link import CONNECT_TIMEOUT_S, Link
from stallwatch_cli.running.plan import Plan
from stallwatch_server.auth.leases import lease_name, under_lease
from stallwatch_server.config.network import PROMISED_PREFIX, digest_of
from stallwatch_server.document.headlines import Json


def connect(server: str, plan: Plan, job_id: str, leads: bool, is_whole_job: bool) -> Link:
    client = Client(server, plan.token, plan.ca_file, CONNECT_TIMEOUT_S)
    link = Link(client.url, ca_file=plan.ca_file)
    if is_whole_job:  # Otherwise no launcher follows that could show the token.
        link.lease_secret = secrets.token_urlsafe()
    lease = lease_name(link.lease_secret) if link.lease_secret else None
    try:
        tokens = client.job_tokens(job_id, {"lease": lease})
        link.report_token = str(tokens.get("report_token") or "")
        link.read_token = str(tokens.get("read_token") or "")
    except ServerError as error:
        link.is_reachable = False
        if error.may_pass:
            link.report_token, link.read_token = _promise_tokens(client, job_id, lease)
        if leads:
            until = " until that changes" if error.may_pass else ""
            say(f"stallwatch: {error}. The job runs all the same, unwatched{until}.")
    if leads:
        link.cleanup.callback(local_jobs.withdraw_server, job_id)
    if leads and plan.webhook.url:
        # A central server fetches no URL on a job's word, so its webhook is served from here.
        ca_file = plan.ca_file and str(plan.ca_file.resolve())
        upstream = {"url": link.url, "token": link.read_token, "ca_file": ca_file}
        link.start_server(job_id, plan, upstream=upstream)
    return link


def _promise_tokens(client: Client, job_id: str, lease: str | None) -> tuple[str, str]:
    """Make up a report and a read token, and vouch for them as soon as the server answers."""
    report = under_lease(PROMISED_PREFIX + secrets.token_urlsafe(), lease)
    read = PROMISED_PREFIX + secrets.token_urlsafe()
    claim = {"promised": {"report": digest_of(report), "read": digest_of(read)}, "lease": lease}
    threading.Thread(target=_vouch, args=(client, job_id, claim), name="claim", daemon=True).start()
    return report, read


def _vouch(client: Client, job_id: str, claim: Json) -> None:
    retry_after_s = 0.0
    for failures in itertools.count(1):
        time.sleep(backoff_s(failures, retry_after_s))
        try:
            client.job_tokens(job_id, claim)
        except ServerError as error:
            retry_after_s = error.retry_after_s
            if error.may_pass:
                continue
        return
