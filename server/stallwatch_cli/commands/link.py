"""``stallwatch link``"""

import contextlib
from typing import Annotated

import typer

from stallwatch_cli import local_jobs, lookup
from stallwatch_cli.client import ServerError
from stallwatch_cli.errors import UserError
from stallwatch_cli.render import page_link
from stallwatch_cli.server_options import CaFile, Server, Token, TokenFile, command, connect
from stallwatch_server.text.words import printable

app = command()


@app.command()
def link(
    job: Annotated[
        str | None,
        typer.Argument(help="An id, a name or the scheduler's id. Default: the latest job."),
    ] = None,
    server: Server = None,
    token: Token = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Print the address of a job's web page, with a token that opens that job alone."""
    if lookup.means_own_jobs(server):
        job_id = lookup.find_saved(job).job.id
        info = local_jobs.read_server(job_id)
        if info is None:
            raise UserError(
                printable(f"{job_id} has ended, and its page with it. See stallwatch why {job_id}.")
            )
        print(page_link(info["url"], job_id, info["read_token"]))
        return
    client = connect(server, token, token_file, ca_file)
    with lookup.explaining_absence(server):
        job_id = lookup.find_on_server(client, job)
    job_token = ""
    # Only a job's owner gets one. Others sign in, since their own token must not be in a link.
    with contextlib.suppress(ServerError):
        job_token = client.job_tokens(job_id)["read_token"]
    print(page_link(client.url, job_id, job_token))
