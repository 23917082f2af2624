"""``stallwatch nodes``"""

from typing import Annotated

from stallwatch_cli.options import seconds_in
from stallwatch_cli.render import moment, table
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
from stallwatch_server.document.listings import HostList

app = command()


@app.command()
def nodes(
    since: Annotated[str, option("since", "How far back to look. Default: 30d.", "D")] = "30d",
    as_json: AsJson = False,
    server: Server = None,
    token: Token = None,
    token_file: TokenFile = None,
    ca_file: CaFile = None,
) -> None:
    """Rank hosts by the pages that blamed them. SUSPECT leaves out faults of code and data."""
    client = connect(server, token, token_file, ca_file)
    path = f"/api/v1/nodes?seconds={seconds_in('--since', since):.3f}"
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
