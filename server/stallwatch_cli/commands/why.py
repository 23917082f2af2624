"""``stallwatch why``"""

import sys
from pathlib import Path
from typing import Annotated

import typer

from stallwatch_cli import local_jobs, lookup
from stallwatch_cli.errors import UserError
from stallwatch_cli.render import render_document, wants_color
from stallwatch_cli.server_options import (
    AsJson,
    CaFile,
    Save,
    Server,
    Token,
    TokenFile,
    command,
    connect,
    target,
)
from stallwatch_server.document.model import read_document

app = command()


@app.command()
def why(
    job: Annotated[
        str | None,
        typer.Argument(help="An id, a name or the scheduler's id. Default: the latest job."),
    ] = None,
    source: Annotated[Path | None, target("from", "Read a saved document.", "FILE")] = None,
    save: Save = None,
    as_json: AsJson = False,
    server: Server = None,
    token: Token = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show the diagnosis of a job."""
    if source:
        if job:
            raise UserError("give a job or --from, not both")
        try:
            document = read_document(source)
        except ValueError as error:
            raise UserError(str(error)) from None
    elif lookup.means_own_jobs(server):
        document = lookup.refreshed(lookup.find_saved(job))
    else:
        client = connect(server, token, token_file, ca_file)
        with lookup.explaining_absence(server):
            job_id = lookup.find_on_server(client, job)
        document = lookup.fetch_document(client, job_id, ranks=True)
    text = document.model_dump_json(indent=2)
    print(text if as_json else render_document(document, wants_color(sys.stdout)))
    if save:
        local_jobs.save_as(save, text)
