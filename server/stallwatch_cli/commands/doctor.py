"""``stallwatch doctor``"""

import dataclasses
import json
import os
import re
import shutil
import sys
import time
from typing import Annotated

from stallwatch import _launch
from stallwatch_agent.errors import UserError
from stallwatch_agent.options import ServerAccess
from stallwatch_agent.sidecar.settings import host_name, read_settings
from stallwatch_agent.wire.report import JOB_ID_PATTERN
from stallwatch_cli.checkup import node
from stallwatch_cli.checkup.hardware import check_hardware
from stallwatch_cli.checkup.interpreter import check_interpreter
from stallwatch_cli.checkup.result import Result
from stallwatch_cli.checkup.server import check_server
from stallwatch_cli.client import connect
from stallwatch_cli.options import is_disabled
from stallwatch_cli.render import table
from stallwatch_cli.server_options import AsJson, option, with_access
from stallwatch_server.text.words import printable

_OTHER_NODES_AWAITED_S = 3.0
_CONCLUSIONS = {
    "failed": "jobs will not be watched",
    "partly": "jobs will be watched, with gaps",
    "ok": "jobs will be watched",
}


def _check_settings(job_id: str) -> Result | None:
    if is_disabled():
        return Result("settings", "failed", "STALLWATCH_DISABLE is set", "unset it.")
    try:
        read_settings({**os.environ, "STALLWATCH_JOB_ID": job_id})
    except UserError as error:
        return Result("settings", "failed", str(error), "correct that option's variable.")
    return None


def _as_text(host: str, verdict: str, results: list[Result]) -> str:
    rows: list[tuple[str, str, str]] = []
    for result in results:
        rows.append((result.verdict, result.topic, result.what))
        if result.advice:
            rows.append(("", "", f"Fix: {result.advice}"))
    lines = [f"{printable(host)}: {_CONCLUSIONS[verdict]}", *(f"  {row}" for row in table(rows))]
    return "\n".join(lines)


@with_access
def app(
    access: ServerAccess,
    python: Annotated[
        str | None,
        option("job-python", "The job's interpreter; by default the one on PATH.", "PROGRAM"),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Say what will and won't be seen on this node, and whether it reaches the server.

    Put it in place of your script to check every node:

    stallwatch run -- mpiexec -hosts a,b stallwatch doctor

    It exits with 1 where jobs would not be watched.
    """
    environment = os.environ
    if not node.speaks_for_node(environment):
        return
    token = access.token or environment.get("STALLWATCH_REPORT_TOKEN")
    client = connect(dataclasses.replace(access, token=token)) if access.server else None
    python = python or shutil.which("python") or shutil.which("python3") or sys.executable
    job_id = environment.get("STALLWATCH_JOB_ID") or "doctor"
    checks = [
        _check_settings(job_id),
        node.check_launcher(environment),
        node.check_sidecar(environment),
        node.check_shared_memory(environment),
        *check_interpreter(python, environment),
        *check_hardware(environment),
        check_server(client, job_id if re.fullmatch(JOB_ID_PATTERN, job_id) else "doctor"),
    ]
    results = [result for result in checks if result]
    verdict = next(word for word in _CONCLUSIONS if any(r.verdict == word for r in results))
    host = host_name(environment)
    found = {"host": host, "verdict": verdict, "checks": list(map(dataclasses.asdict, results))}
    # In one write, so that the lines of several nodes do not mingle.
    sys.stdout.write(f"{json.dumps(found) if as_json else _as_text(host, verdict, results)}\n")
    sys.stdout.flush()
    if verdict == "failed":
        if _launch.identify(environment):
            time.sleep(_OTHER_NODES_AWAITED_S)  # A launcher ends the others at the first failure.
        sys.exit(1)
