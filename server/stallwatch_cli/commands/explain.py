"""``stallwatch explain``: who is to blame, from a saved log."""

import shlex
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from stallwatch_agent.errors import UserError
from stallwatch_agent.logs.blocks import PackedError
from stallwatch_agent.logs.reader import read_log
from stallwatch_agent.wire.base import MAX_RANKS, clip
from stallwatch_agent.wire.logs import LogReport
from stallwatch_agent.wire.report import JobInfo
from stallwatch_cli.local_jobs import save_as
from stallwatch_cli.render import render_incident, table, wants_color
from stallwatch_cli.server_options import AsJson, Save, command
from stallwatch_server.diagnosis.facts.logged import least_world_size
from stallwatch_server.diagnosis.logs import Explanation, explain_log
from stallwatch_server.diagnosis.model import Job
from stallwatch_server.document.model import Document, JobSummary, Model
from stallwatch_server.incidents.describe import incident_from
from stallwatch_server.text.words import counted, name_ranks, printable

app = command()

_STDIN = "-"


class HistoryLine(Model):
    line: int
    time: str | None
    """As the log gives it, in an unknown zone."""
    repeats: int
    what: str
    kind: str
    ranks: list[int]
    """The suspects, going by the log up to here."""


class LogDocument(Document):
    history: list[HistoryLine]


@app.command()
def explain(
    log: Annotated[
        str, typer.Argument(metavar="LOG", help="The job's output, plain or gzipped; - is stdin.")
    ] = _STDIN,
    world_size: Annotated[
        int | None,
        typer.Option(
            envvar="STALLWATCH_WORLD_SIZE",
            min=1,
            max=MAX_RANKS,
            help="How many ranks the job had. A log rarely says.",
        ),
    ] = None,
    as_json: AsJson = False,
    save: Save = None,
) -> None:
    """Say which ranks to suspect, from Horovod's stall warnings or PyTorch's timeouts."""
    name = "stdin" if log == _STDIN else clip(Path(log).name)
    report = _read(log)
    if not report.lines:
        raise UserError(f"{printable(name)} is empty. The warnings go to the job's stderr.")
    if save and log != _STDIN and save.exists() and save.samefile(log):
        raise UserError("--save would overwrite the log. Name another file.")
    if world_size is not None and world_size < (least := least_world_size(report)):
        raise UserError(f"--world-size is {world_size}, but the log shows at least {least} ranks.")
    document = _document(name, report, explain_log(report, world_size))
    text = document.model_dump_json(indent=2)
    print(text if as_json else _render(document, report.lines))
    if save:
        save_as(save, text)


def _read(log: str) -> LogReport:
    shown = printable(log)
    try:
        if log != _STDIN:
            with open(log, "rb") as file:
                return read_log(file)
        if sys.stdin is None or sys.stdin.isatty():
            raise UserError("name a log, or pipe one in: stallwatch explain slurm-1234.out")
        return read_log(sys.stdin.buffer)
    except OSError as error:
        raise UserError(f"cannot read {shown}: {error.strerror}.") from None
    except PackedError as error:
        unpack = f"{error.unpacker} {printable(shlex.quote(log))}"
        raise UserError(f"the log is packed. Try: {unpack} | stallwatch explain") from None


def _document(name: str, report: LogReport, explanation: Explanation) -> LogDocument:
    summary = JobSummary(
        id=name,
        name=name,
        state=explanation.state,
        world_size=explanation.world_size,
        watched=0,
        not_watched=list(explanation.limits),
    )
    document = LogDocument(job=summary, history=[])
    if not explanation.history:
        return document
    job = Job(name, JobInfo(name=name), 0, explanation.world_size, {}, [], 0.0)
    incident = incident_from(explanation.history[-1].finding, job, datetime.now(UTC))
    suspects = set(incident.ranks)
    incident.hosts = sorted({host for rank, host in report.hosts if rank in suspects})
    document.incidents = [incident]
    document.history = [
        HistoryLine(
            line=moment.line,
            time=moment.time,
            repeats=moment.repeats,
            what=moment.what,
            kind=moment.finding.kind,
            ranks=list(moment.finding.ranks),
        )
        for moment in explanation.history
    ]
    return document


def _render(document: LogDocument, lines: int) -> str:
    limits = [f"  - {printable(limit)}" for limit in document.job.not_watched]
    if not document.incidents:
        nothing = (
            f"stallwatch: {printable(document.job.id)} has no Horovod stall warning and no "
            f"PyTorch collective timeout in its {counted(lines, 'line')}.\n\n"
            "  That does not rule out a stall. Nothing is logged when all ranks stop at once, or "
            "before the timeout.\n  Horovod warns on rank 0's stderr only. If the job still "
            "hangs, try `stallwatch inspect PID`."
        )
        return "\n".join([nothing, *limits])
    verdict = render_incident(document, document.incidents[0], wants_color(sys.stdout))
    rows = [
        (
            f"line {moment.line:,}",
            moment.time or "",
            f"suspect {name_ranks(moment.ranks)}" if moment.ranks else "no suspect",
            moment.what + (f" ({moment.repeats:,} times)" if moment.repeats > 1 else ""),
        )
        for moment in document.history
    ]
    history = ["", "Over time:", *(f"  {row}" for row in table(rows))]
    return "\n".join(
        [verdict, *history, *(["", "This log cannot tell:"] if limits else []), *limits]
    )
