"""Finds jobs: on a central server, or among the user's own on this machine."""

import contextlib
from collections.abc import Iterator
from typing import TypeVar
from urllib.parse import urlencode

from stallwatch_agent.client import Client
from stallwatch_agent.errors import ServerError, UserError
from stallwatch_agent.options import ServerAccess
from stallwatch_cli import local_jobs
from stallwatch_cli.client import connect
from stallwatch_server.document import saved
from stallwatch_server.document.listings import IncidentPage, JobPage, Page
from stallwatch_server.document.model import (
    SCHEMA_VERSION,
    Document,
    Incident,
    JobSummary,
    Version,
    read_document,
)

P = TypeVar("P", bound=Page)


def _pages(client: Client, what: str, model: type[P], **query: str) -> Iterator[P]:
    while True:
        path = f"{what}?{urlencode(query, errors='replace')}"
        yield (page := client.ask("GET", path, model.model_validate_json))
        if not page.next:
            return
        query["cursor"] = page.next


def active_jobs(client: Client, **query: str) -> list[JobSummary]:
    pages = _pages(client, "jobs", JobPage, active="true", limit="1000", **query)
    return [job for page in pages for job in page.jobs]


def open_incidents(client: Client) -> list[Incident]:
    pages = _pages(client, "incidents", IncidentPage, open="true", limit="1000")
    return [incident for page in pages for incident in page.incidents]


def fetch_document(client: Client, job_id: str, ranks: bool = True) -> Document:
    def decode(answer: bytes) -> Document:
        if Version.model_validate_json(answer).schema_version > SCHEMA_VERSION:
            raise UserError(f"{client.url} runs a newer stallwatch than this: upgrade it here")
        return Document.model_validate_json(answer)

    return client.ask("GET", f"jobs/{job_id}?ranks={str(ranks).lower()}", decode)


def find_on_server(client: Client, name: str | None) -> str:
    """The id of the latest job that is known by that id, name or scheduler's id."""
    page = next(_pages(client, "jobs", JobPage, **({"name": name} if name else {})))
    ids = [job.id for job in page.jobs]
    if not ids:
        wanted = f"no job {name}" if name else "no jobs"
        hint = "See stallwatch status." if page.complete else "Its database is unavailable."
        raise UserError(f"{client.url} has {wanted} that you may see. {hint}")
    return name if name in ids else ids[0]


def means_own_jobs(access: ServerAccess) -> bool:
    """Whether a command is about the jobs that the user has run here: no server is named."""
    return not access.server and bool(saved.document_paths())


def saved_documents() -> Iterator[Document]:
    """Yield them, latest first. One that cannot be read does not hide the others."""
    for path in saved.document_paths():
        with contextlib.suppress(ValueError):
            yield read_document(path)


def _saved_as(name: str | None) -> Iterator[Document]:
    for document in saved_documents():
        if name in (None, document.job.id, document.job.name, document.job.scheduler_id):
            yield document


def find_saved(name: str | None) -> Document:
    """The job of that id, or else the latest that is known by that name."""
    latest = None
    for document in _saved_as(name):
        if name in (None, document.job.id):
            return document
        latest = latest or document
    if latest is None:
        hint = "See stallwatch status, or pass --server."
        raise UserError(f"none of your jobs here is called {name or ''}. {hint}")
    return latest


def embedded_client(job_id: str, timeout_s: float = 30.0) -> Client | None:
    info = local_jobs.read_server(job_id)
    return connect(ServerAccess(info.url, token=info.read_token), timeout_s) if info else None


def live_client(name: str | None) -> Client | None:
    """A client for the embedded server of the latest running job of that name."""
    return next(filter(None, (embedded_client(each.job.id) for each in _saved_as(name))), None)


def refreshed(document: Document, ranks: bool = True) -> Document:
    """Ask the job's own server, if it still answers. A job that has lost it is not running."""
    job = document.job
    if job.state in ("finished", "failed"):
        return document
    client = embedded_client(job.id, timeout_s=3)
    if client is None:
        job.state = "unknown"
        return document
    try:
        return fetch_document(client, job.id, ranks)
    except ServerError:
        return document  # Its server may listen on the loopback of another host.


@contextlib.contextmanager
def explaining_absence(access: ServerAccess) -> Iterator[None]:
    """Reword the error where nothing answers at the default address, which was only a guess."""
    try:
        yield
    except ServerError as error:
        if access.server or error.status:
            raise
        raise UserError(
            "you have run no job here, and no server is running on this host. "
            "Start one with stallwatch run -- COMMAND, or pass --server."
        ) from None
