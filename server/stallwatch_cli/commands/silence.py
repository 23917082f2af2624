"""``stallwatch silence``"""

import functools
import os
from typing import Annotated
from urllib.parse import quote

import typer

from stallwatch_agent.errors import UserError
from stallwatch_agent.options import ServerAccess
from stallwatch_cli import lookup
from stallwatch_cli.client import connect
from stallwatch_cli.options import seconds_in
from stallwatch_cli.render import moment, table
from stallwatch_cli.server_options import option, with_access
from stallwatch_server.document.listings import Silence, SilenceList
from stallwatch_server.text.words import printable

_target = functools.partial(option, has_variable=False)


@with_access
def app(
    access: ServerAccess,
    job: Annotated[str | None, typer.Argument(help="An id, a name or the scheduler's id.")] = None,
    host: Annotated[str | None, _target("host", "Incidents that blame this host.", "NAME")] = None,
    kind: Annotated[str | None, _target("kind", "Incidents of this kind.", "KIND")] = None,
    everything: Annotated[bool, _target("all", "Every job that you may silence.")] = False,
    duration: Annotated[str, option("for", "How long. Default: 1h.", "D")] = "1h",
    reason: Annotated[str, option("reason", "Shown in the list.", "TEXT")] = "",
    lift: Annotated[str | None, _target("lift", "End a silence early.", "ID")] = None,
) -> None:
    """Hold back pages for a while. With nothing to silence, list the silences in force."""
    client = connect(access)
    if lookup.means_own_jobs(access):
        client = lookup.live_client(job) or client
    if lift:
        path = f"silences/{quote(lift, '', errors='replace')}"
        lifted = client.ask("DELETE", path, Silence.model_validate_json)
        print(printable(f"Pages for {_scope(lifted)} are sent again."))
    elif job or host or kind or everything:
        wanted = {
            "seconds": seconds_in("--for", duration),
            "job": lookup.find_on_server(client, job) if job else None,
            "host": host,
            "kind": kind,
            "reason": reason,
        }
        made = client.ask("POST", "silences", Silence.model_validate_json, wanted)
        print(printable(f"Pages for {_scope(made)} are held until {moment(made.until)}."))
        print(f"To end that early: stallwatch silence --lift {made.id}")
    elif {reason, duration} - {"", "1h", *map(os.getenv, ("STALLWATCH_REASON", "STALLWATCH_FOR"))}:
        raise UserError("say what to silence: a job, --host, --kind or --all")
    else:
        listed = client.ask("GET", "silences", SilenceList.model_validate_json)
        rows = [
            (one.id, _scope(one), moment(one.until), one.created_by, one.reason)
            for one in listed.silences
        ]
        lines = table([("ID", "COVERS", "UNTIL", "BY", "REASON"), *rows])
        print("\n".join(lines) if rows else "No silence is in force.")


def _scope(silence: Silence) -> str:
    scope = {"job": silence.job, "host": silence.host, "kind": silence.kind, "user": silence.user}
    return ", ".join(f"{key} {value}" for key, value in scope.items() if value) or "all jobs"
