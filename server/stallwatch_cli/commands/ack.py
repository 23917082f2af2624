"""``stallwatch ack``"""

from typing import Annotated

import typer

from stallwatch_agent.client import Client
from stallwatch_agent.errors import ServerError, UserError
from stallwatch_agent.options import ServerAccess
from stallwatch_cli import lookup
from stallwatch_cli.client import connect
from stallwatch_cli.server_options import with_access
from stallwatch_server.document import saved
from stallwatch_server.document.headlines import title
from stallwatch_server.document.model import Incident
from stallwatch_server.text.words import printable


@with_access
def app(
    access: ServerAccess,
    target: Annotated[
        str, typer.Argument(metavar="INCIDENT|JOB", help="A job stands for its open incidents.")
    ],
) -> None:
    """Say that you are on it. No more updates are sent; the resolution still is."""
    embedded = [] if access.server else _embedded_clients()
    hint = "See stallwatch status."
    for client in embedded or [connect(access)]:
        try:
            incidents = _open_incidents(client, target)
        except ServerError as error:
            if not embedded:
                raise
            hint = f"One of your jobs could not be asked: {error}."
            continue
        for incident in incidents:
            path = f"jobs/{incident.job_id}/incidents/{incident.id}/ack"
            done = client.ask("POST", path, Incident.model_validate_json, {})
            what = f"{done.id} of {done.job_id} ({title(done)})"
            print(printable(f"Incident {what} is acknowledged by {done.acknowledged_by}."))
        if incidents:
            return
    raise UserError(f"there is no open incident for {target}. {hint}")


def _embedded_clients() -> list[Client]:
    clients = (lookup.embedded_client(path.stem) for path in saved.document_paths())
    return [client for client in clients if client]


def _open_incidents(client: Client, target: str) -> list[Incident]:
    jobs = {job.id for job in lookup.active_jobs(client, name=target)}
    incidents = lookup.open_incidents(client)
    return [one for one in incidents if one.id == target or one.job_id in jobs]
