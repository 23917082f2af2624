"""``stallwatch nodes``"""

from typing import Annotated

from stallwatch_agent.options import ServerAccess
from stallwatch_cli.client import connect
from stallwatch_cli.options import seconds_in
from stallwatch_cli.render import moment, table
from stallwatch_cli.server_options import AsJson, option, with_access
from stallwatch_server.document.listings import HostList


@with_access
def app(
    access: ServerAccess,
    since: Annotated[str, option("since", "How far back to look. Default: 30d.", "D")] = "30d",
    as_json: AsJson = False,
) -> None:
    """Rank hosts by the pages that blamed them. SUSPECT leaves out faults of code and data."""
    client = connect(access)
    path = f"nodes?seconds={seconds_in('--since', since):.3f}"
    answer = client.ask("GET", path, HostList.model_validate_json)
    rows = [
        (
            host.host,
            *map(str, (host.suspect, host.incidents, host.jobs)),
            moment(host.last_at),
            ", ".join(f"{count} {kind}" for kind, count in host.kinds.items()),
        )
        for host in answer.nodes
    ]
    if as_json:
        print(answer.model_dump_json(indent=2))
    elif rows:
        print("\n".join(table([("HOST", "SUSPECT", "PAGES", "JOBS", "LAST", "KINDS"), *rows])))
    else:
        print(f"No page has blamed a host in the last {since}.")
