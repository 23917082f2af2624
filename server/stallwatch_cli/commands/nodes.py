"""``stallwatch nodes``"""

from typing import Annotated

from stallwatch_agent.options import ServerAccess
from stallwatch_cli.client import connect
from stallwatch_cli.options import seconds_in
from stallwatch_cli.render import moment, table
from stallwatch_cli.server_options import AsJson, option, with_access
from stallwatch_server.document.listings import Host, HostList


@with_access
def app(
    access: ServerAccess,
    since: Annotated[str, option("since", "How far back to look. Default: 30d.", "D")] = "30d",
    as_json: AsJson = False,
) -> None:
    """Rank hosts by the pages that they may have caused. Faults of code and data do not count."""
    client = connect(access)
    path = f"nodes?seconds={seconds_in('--since', since):.3f}"
    answer = client.ask("GET", path, HostList.model_validate_json)
    rows = [
        (
            host.host,
            _verdict(host),
            *map(str, (host.faults, host.suspect, host.jobs)),
            moment(host.last_at),
            ", ".join(f"{count} {kind}" for kind, count in host.kinds.items()),
        )
        for host in answer.nodes
        if host.suspect
    ]
    heading = "HOST", "VERDICT", "FAULTS", "SUSPECT", "JOBS", "LAST", "KINDS"
    if as_json:
        print(answer.model_dump_json(indent=2))
    elif rows:
        print("\n".join(table([heading, *rows])))
    else:
        print(f"No page has blamed a host in the last {since}, other than for code or data.")


def _verdict(host: Host) -> str:
    if host.is_repeat_offender:
        return "repeat offender"
    return "may be bad luck" if host.episodes > 1 else "one occasion"
