"""Checks whether this node's reports would be taken."""

import time

from stallwatch_agent.client import Client
from stallwatch_agent.errors import ServerError
from stallwatch_agent.wire.report import VERSION
from stallwatch_cli.checkup.result import Result

_NOT_A_REPORT = 422


def check_server(client: Client | None, job_id: str) -> Result:
    if client is None:
        return Result("server", "ok", "none is set, so `stallwatch run` starts one for each job")
    began = time.monotonic()
    try:
        # The server looks at the token and the version first, and keeps nothing of this.
        client.ask("POST", f"jobs/{job_id}/reports", bytes, {"version": VERSION})
    except ServerError as error:
        if error.status != _NOT_A_REPORT or "upgrade" in str(error):
            return Result("server", "failed", str(error), _advice(error))
        took = f"{1000 * (time.monotonic() - began):,.0f} ms"
        return Result("server", "ok", f"{client.url} takes this node's reports ({took})")
    return Result("server", "failed", f"{client.url} does not answer like a stallwatch server")


def _advice(error: ServerError) -> str:
    if error.status in (401, 403):
        return "use a token that may report."
    if error.status is None:
        return (
            "check --server and the firewall; for the job's own server, --listen and --advertise."
        )
    return ""
