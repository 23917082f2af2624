"""``stallwatch status``"""

import contextlib
import json
import shutil
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Annotated

from stallwatch_cli import local_jobs, lookup
from stallwatch_cli.client import Client
from stallwatch_cli.errors import UserError
from stallwatch_cli.render import paint, printable, table, wants_color
from stallwatch_cli.server_options import (
    AsJson,
    CaFile,
    Server,
    Token,
    TokenFile,
    command,
    connect,
    option,
)
from stallwatch_server.headlines import Json, title
from stallwatch_server.words import counted, format_duration, name_ranks

app = command()

_REFRESH_S = 2.0
_STATES = ("stalled", "failed", "unknown", "paused", "starting", "running", "finished")
_HEADINGS = ("JOB", "STATE", "USER", "SCHEDULER", "RANKS", "STEPS", "STALLED", "WASTED", "CAUSE")


@app.command()
def status(
    watch: Annotated[bool, option("watch", "Keep it up to date until Ctrl-C.")] = False,
    as_json: AsJson = False,
    server: Server = None,
    token: Token = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """List jobs, the worst first: a server's, or else your own on this machine."""
    client = connect(server, token, token_file, ca_file)

    def describe() -> str:
        if not server and local_jobs.document_paths():
            documents = [lookup.refreshed(one, ranks=False) for one in lookup.saved_documents()]
            jobs = [document["job"] for document in documents]
            incidents = [
                incident | {"job_id": document["job"]["id"]}
                for document in documents
                for incident in document["incidents"]
                if not incident["resolved_at"]
            ]
        else:
            with lookup.explaining_absence(server):
                jobs, incidents = _from_server(client)
        overview = _worst_first(jobs, incidents)
        return json.dumps({"jobs": overview}) if as_json else _render(overview)

    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(describe, is_screen=sys.stdout.isatty() and not as_json)
    else:
        print(describe())


def _from_server(client: Client) -> tuple[list[Json], list[Json]]:
    jobs = list(lookup.every(client, "jobs", active="true"))
    return jobs, list(lookup.every(client, "incidents", open="true"))


def _wasted(job: Json) -> float:
    return float(max((incident["wasted_rank_hours"] for incident in job["incidents"]), default=0))


def _severity(job: Json) -> str | None:
    return job["incidents"][0]["severity"] if job["incidents"] else None


def _worst_first(jobs: list[Json], incidents: list[Json]) -> list[Json]:
    by_job = defaultdict(list)
    for incident in sorted(incidents, key=lambda incident: incident["severity"] != "page"):
        by_job[incident["job_id"]].append(incident)

    def urgency(job: Json) -> tuple[bool, int, float]:
        is_over = job["state"] in ("finished", "failed", "unknown")
        severity = ("page", "notice", None).index(_severity(job))
        return is_over, 0 if is_over else severity, 0 if is_over else -_wasted(job)

    return sorted((job | {"incidents": by_job[job["id"]]} for job in jobs), key=urgency)


def _row(job: Json) -> tuple[str, ...]:
    cause = stalled = ""
    if job["incidents"]:
        worst = job["incidents"][0]
        cause = title(worst) + (f", {name_ranks(worst['ranks'])}" if worst["ranks"] else "")
        remark = "acknowledged" if worst["acknowledged_at"] else worst["held"]
        cause += f" ({remark})" if remark else ""
        if worst["stalled_seconds"] is not None:
            stalled = format_duration(worst["stalled_seconds"])
    watched = f"{job['watched']}/" if job["watched"] != job["world_size"] else ""
    return (
        job["id"],
        job["state"],
        job["user"],
        job["scheduler_id"] or "",
        f"{watched}{job['world_size']}",
        f"{job['steps']:,}",
        stalled,
        f"{_wasted(job):,.1f} rank-h" if _wasted(job) >= 0.05 else "",
        cause,
    )


def _render(jobs: list[Json]) -> str:
    if not jobs:
        return "No job is being watched."
    color = wants_color(sys.stdout)
    rows = [_row(job) for job in jobs]
    used = [column for column in range(len(_HEADINGS)) if any(row[column] for row in rows)]
    heading, *lines = table([[row[column] for column in used] for row in (_HEADINGS, *rows)])
    styles = {"page": "red", "notice": "yellow"}
    for index, job in enumerate(jobs):
        if severity := _severity(job):
            lines[index] = paint(lines[index], styles[severity], color)
    states = [job["state"] for job in jobs]
    tally = ", ".join(f"{states.count(state)} {state}" for state in _STATES if state in states)
    return "\n".join(
        [f"{counted(len(jobs), 'job')}: {tally}", paint(heading, "bold", color), *lines]
    )


def _watch(describe: Callable[[], str], is_screen: bool) -> None:
    text, shown = describe(), None
    while True:
        if is_screen:
            lines = text.splitlines()[: shutil.get_terminal_size().lines - 1]
            # Home, no wrapping, each line cleared to its end, then all that is below.
            sys.stdout.write("\x1b[H\x1b[?7l" + "\x1b[K\n".join(lines) + "\x1b[K\n\x1b[J\x1b[?7h")
            sys.stdout.flush()
        elif text != shown:
            print(text, flush=True)
        shown = text
        time.sleep(_REFRESH_S)
        try:
            text = describe()
        except UserError as error:
            if is_screen:
                text = printable(f"stallwatch: {error}")
            else:
                print(f"stallwatch: {error}", file=sys.stderr)
