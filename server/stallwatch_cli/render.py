"""Turns a job document into text for a terminal."""

import os
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import TextIO

from stallwatch_cli.figures import rank_cells
from stallwatch_server.document.headlines import evidence_rows, facts, headline, title
from stallwatch_server.document.model import Document, Incident, JobSummary, MergedStack, Quiet
from stallwatch_server.text.words import (
    counted,
    format_duration,
    format_ranges,
    name_ranks,
    printable,
)

_STYLES = {"red": "1;31", "yellow": "1;33", "green": "32", "bold": "1", "dim": "2"}
_WIDEST_PADDING = 72
_EARLIER_SHOWN = 5
_STACKS_SHOWN = 4
_FRAMES_SHOWN = 6


def wants_color(stream: TextIO) -> bool:
    return stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str, color: bool) -> str:
    return f"\x1b[{_STYLES[style]}m{text}\x1b[0m" if color else text


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Align the columns. One very long cell does not push the other rows apart."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [
        max((len(cell) for cell in column if len(cell) <= _WIDEST_PADDING), default=0)
        for column in zip(*cells, strict=True)
    ]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def _explanation(incident: Incident, color: bool) -> list[str]:
    lines = []
    if rows := evidence_rows(incident):
        lines += ["", *(f"  {line}" for line in table(rows))]
    lines += ["", f"  {printable(incident.summary)}"]
    if incident.advice:
        lines.append(f"  {paint('Fix:', 'bold', color)} {printable(incident.advice)}")
    return lines


def render_incident(document: Document, incident: Incident, color: bool) -> str:
    """Show the verdict, the evidence and the fix; or one line, once it is resolved."""
    verdict = headline(document.job, incident)
    if incident.resolved_at:
        return f"stallwatch: {paint(verdict, 'green', color)}"
    style = "red" if incident.severity == "page" else "yellow"
    return "\n".join(
        [f"stallwatch: {paint(verdict, style, color)}", *_explanation(incident, color)]
    )


def _state_line(job: JobSummary) -> str:
    state = {"finished": "has finished", "failed": "has failed", "unknown": "is not reporting"}
    details = [f"{job.watched} of {counted(job.world_size, 'rank')} watched"]
    if job.steps:
        details.append(counted(job.steps, "step"))
    condition = state.get(job.state, f"is {job.state}")
    return printable(f"stallwatch: {job.id} {condition} ({', '.join(details)})")


def page_link(server: str, job_id: str, token: str) -> str:
    """A job's web address. The token is in the fragment, which browsers send to nobody."""
    return printable(f"{server}/#/jobs/{job_id}" + (f"?token={token}" if token else ""))


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _footnote(job: JobSummary, incident: Incident) -> str:
    parts = [f"Incident {incident.id}", *(f"{k}: {v}" for k, v in facts(job, incident))]
    if incident.acknowledged_at:
        parts.append(f"Acknowledged by {incident.acknowledged_by or 'someone'}")
    if incident.held:
        parts.append(f"Page held back: {incident.held}")
    return printable(" | ".join(parts))


def _stack_lines(stack: MergedStack) -> list[str]:
    """Show the innermost frame, then the user's own."""
    times = f" x{stack.count}" if stack.count > 1 else ""
    doing = f": {stack.doing}" if stack.doing else ""
    frames = [frame for depth, frame in enumerate(stack.frames) if frame.user or not depth]
    lines = table([(frame.where, frame.function) for frame in frames[:_FRAMES_SHOWN]])
    heading = printable(f"{name_ranks(stack.ranks)}, {stack.thread}{times}{doing}")
    return [f"  {heading}", *(f"    {line}" for line in lines)]


def _quiet_lines(quiet: Quiet) -> list[str]:
    """Say what a job that stands still waits for, when it would page, and which rules abstain."""
    lines = [quiet.waits_for]
    if quiet.pages_in_seconds is not None:
        lines.append(
            f"It pages in about {format_duration(quiet.pages_in_seconds)} if nothing changes."
        )
    rules: dict[str, list[str]] = {}
    for abstention in quiet.abstentions:
        rules.setdefault(abstention.reason, []).append(abstention.rule)
    if rules:
        lines.append("Not found so far:")
        lines += [f"  {', '.join(names)}: {reason}" for reason, names in rules.items()]
    return [f"  {printable(line)}" for line in lines]


def render_document(document: Document, color: bool) -> str:
    """Show the open incidents, pages first; with none open, the latest that mattered."""
    job = document.job
    ranked = sorted(
        document.incidents,
        key=lambda incident: (incident.severity == "page", incident.opened_at),
        reverse=True,
    )
    earlier = [incident for incident in ranked if incident.resolved_at]
    blocks = [
        f"{render_incident(document, incident, color)}\n"
        f"  {paint(_footnote(job, incident), 'dim', color)}"
        for incident in ranked
        if not incident.resolved_at
    ]
    if not blocks:
        blocks.append(
            _state_line(job) + (", with no open incident" if earlier else ", no incident")
        )
        if earlier:
            latest = earlier.pop(0)
            lines = [render_incident(document, latest, color), *_explanation(latest, color)]
            blocks.append("\n".join(lines))
    if document.quiet:
        blocks.append("\n".join(_quiet_lines(document.quiet)))
    cells, left_out = rank_cells(document)
    if cells:
        more = [f"and {counted(left_out, 'more rank')}: see --json"] if left_out else []
        blocks.append("\n".join(f"  {line}" for line in table(cells) + more))
    if stacks := document.stacks[:_STACKS_SHOWN]:
        heading = f"  {paint('Stacks, the odd one first:', 'bold', color)}"
        blocks.append("\n".join([heading, *(line for s in stacks for line in _stack_lines(s))]))
    if earlier:
        rows = [
            (moment(past.opened_at), title(past), format_ranges(past.ranks), past.id)
            for past in earlier[:_EARLIER_SHOWN]
        ]
        lines = table([("Earlier", "cause", "ranks", "incident"), *rows])
        blocks.append("\n".join(f"  {line}" for line in lines))
    remarks = [f"not watched: {note}" for note in job.not_watched]
    remarks += [f"page not delivered: {reason}" for reason in document.undelivered]
    if remarks:
        blocks.append("\n".join(f"stallwatch: {printable(remark)}" for remark in remarks))
    return "\n\n".join(blocks)
