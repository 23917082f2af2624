"""``stallwatch drain``

Any user can send a report, so one is only a reason to look. What drains a node is what the
operator's own process then finds on it.
"""

import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

from stallwatch_agent import fabric
from stallwatch_agent.errors import UserError
from stallwatch_agent.nvml.helper import has_driver, look_once
from stallwatch_agent.options import ServerAccess
from stallwatch_agent.sidecar.settings import host_name
from stallwatch_cli import slurm
from stallwatch_cli.checkup.hardware import gpu_faults
from stallwatch_cli.client import connect
from stallwatch_cli.options import seconds_in
from stallwatch_cli.server_options import option, with_access
from stallwatch_server.document import saved
from stallwatch_server.document.listings import HostFault, HostList
from stallwatch_server.text.words import counted, printable

_MARK = "stallwatch: "


@with_access
def app(
    access: ServerAccess,
    limit: Annotated[
        int, option("limit", "Keep at most so many drained. Default: 1.", "N", False)
    ] = 1,
    since: Annotated[str, option("since", "How far back to look. Default: 1h.", "D", False)] = "1h",
    dry_run: Annotated[
        bool, option("dry-run", "Only record what it would do.", None, False)
    ] = False,
    record: Annotated[Path | None, option("record", "Append each decision here.", "FILE")] = None,
) -> None:
    """Drain this SLURM node if a job has blamed it, and its hardware shows a fault.

    Run it on the node as an operator, such as from SLURM's Epilog or HealthCheckProgram.
    """
    if limit < 0:
        raise UserError("--limit takes a number that is not negative")
    host = host_name(os.environ)
    query = urlencode({"host": host, "seconds": f"{seconds_in('--since', since):.3f}"})
    known = connect(access).ask("GET", f"nodes?{query}", HostList.model_validate_json).nodes
    fault = next((each.last_fault for each in known if each.host == host), None)
    if fault is None:
        print(printable(f"No page has put a fault down to {host} in the last {since}."))
    elif not (found := _confirm(fault)):
        print(printable(f"{host} stays: it shows no sign of the {fault.kind} of {fault.job_id}."))
    else:
        reason = printable(f"{_MARK}{found}; incident {fault.incident} of {fault.job_id}")
        path = record or saved.folder().with_name("drains.jsonl")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("a", encoding="utf-8") as file:
                if outcome := _drain(host, reason, limit, dry_run):
                    at = datetime.now(UTC).isoformat(timespec="seconds")
                    entry = {"at": at, "host": host, "outcome": outcome, "reason": reason}
                    print(json.dumps(entry), file=file)
        except OSError as error:
            raise UserError(f"cannot keep the record in {path}: {error.strerror}") from None
        except slurm.SlurmError as error:
            raise UserError(f"SLURM has refused: {error}") from None
        print(printable(f"{host}: {outcome or 'is out of service already'} ({found})"))


def _confirm(fault: HostFault) -> str:
    if fault.kind == "gpu_fault" and has_driver():
        return "; ".join(gpu_faults(look_once()))
    if fault.kind == "transport_stall":
        return "; ".join(f"port {p.name} is down" for p in fabric.find_ports() if p.has_gone_down())
    return ""


def _out_of_service() -> dict[str, tuple[str, str]]:
    """Return the time and the reason of each node that has one."""
    lines = slurm.call(
        "sinfo", "--all", "--noheader", "--list-reasons", "--Node", "--format=%N|%H|%E"
    )
    rows = (line.split("|", 2) for line in lines.splitlines())
    return {row[0]: (row[1], row[2]) for row in rows if len(row) == 3}


def _drained_by_us(nodes: dict[str, tuple[str, str]]) -> list[str]:
    own = [(at, host) for host, (at, reason) in nodes.items() if reason.startswith(_MARK)]
    return [host for _, host in sorted(own)]


def _drain(host: str, reason: str, limit: int, dry_run: bool) -> str | None:
    nodes, update = _out_of_service(), ("scontrol", "update", f"NodeName={host}")
    full = f"not drained, since the limit of {counted(limit, 'node')} is reached"
    if host in nodes:
        return None
    if len(_drained_by_us(nodes)) >= limit:
        return full
    if dry_run:
        return "would be drained"
    slurm.call(*update, "State=DRAIN", f"Reason={reason}")
    if host in _drained_by_us(_out_of_service())[limit:]:  # Others have drained meanwhile.
        slurm.call(*update, "State=RESUME")
        return full
    return "drained"
