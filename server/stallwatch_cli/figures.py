"""The ranks' figures as text: the table of ``why``, and the last lines of ``run``."""

from collections.abc import Callable
from statistics import median_low

from stallwatch_server.document.headlines import Json
from stallwatch_server.text.words import counted, format_duration, name_ranks

_ROWS_SHOWN = 16
_NOTABLE_SHARE = 0.05


def _batch(row: Json) -> str:
    return f"{row['batches']:,}" + ("" if row.get("length") is None else f"/{row['length']:,}")


def _number(key: str) -> tuple[str, Callable[[Json], str]]:
    return key, lambda row: f"{row[key]:,}"


def _duration(key: str) -> tuple[str, Callable[[Json], str]]:
    return key, lambda row: format_duration(row[key])


_COLUMNS: dict[str, tuple[str, Callable[[Json], str]]] = {
    "rank": ("rank", lambda row: str(row["rank"])),
    "host": ("host", lambda row: str(row["host"])),
    "state": ("state", lambda row: str(row["state"])),
    "steps": _number("steps"),
    "epoch": _number("epoch"),
    "batch": ("batches", _batch),
    "samples": _number("samples"),
    "tokens": _number("tokens"),
    "elements": _number("elements"),
    "input": _duration("input_seconds"),
    "compute": _duration("compute_seconds"),
    "waited": _duration("waited_seconds"),
}


def _telling(document: Json) -> list[Json]:
    """Of a large job: the blamed ranks, the extremes of each figure, and then the first."""
    rows: dict[int, Json] = {row["rank"]: row for row in document["ranks"]}
    is_open = [each for each in document["incidents"] if not each.get("resolved_at")]
    chosen = [rank for incident in is_open for rank in incident["ranks"][: _ROWS_SHOWN // 4]]
    for key in ("waited_seconds", "steps", "samples", "tokens", "elements", "input_seconds"):
        values = [(row[key], rank) for rank, row in rows.items() if row.get(key) is not None]
        if values and min(values)[0] != max(values)[0]:
            chosen += [min(values)[1], max(values)[1]]
    shown = [rank for rank in dict.fromkeys([*chosen, *rows]) if rank in rows][:_ROWS_SHOWN]
    return [rows[rank] for rank in sorted(shown)]


def rank_cells(document: Json) -> tuple[list[list[str]], int]:
    """A heading and rows, with only the columns that were observed; and how many rows are left."""
    if not any(row["steps"] or row["waited_seconds"] for row in document.get("ranks", ())):
        return [], 0
    rows = _telling(document)
    columns = {
        heading: (key, text)
        for heading, (key, text) in _COLUMNS.items()
        if any(row.get(key) is not None for row in rows)
    }
    cells = [
        ["-" if row.get(key) is None else text(row) for key, text in columns.values()]
        for row in rows
    ]
    return [list(columns), *cells], len(document["ranks"]) - len(rows)


def summary(document: Json) -> list[str]:
    """Steps, the time lost in waiting, and for whom. Nothing for a job that made no steps."""
    job, rows = document["job"], document.get("ranks", [])
    if not job.get("steps") or not rows:
        return []
    seconds = max(max(row.get("age_seconds", 0) for row in rows), 0.1)
    amounts = [counted(job["steps"], "step")]
    for key in ("samples", "tokens"):
        if total := sum(row.get(key) or 0 for row in rows):
            amounts.append(counted(total, key[:-1]))
    lines = [f"{', '.join(amounts)} in {format_duration(seconds)}"]

    def lost(lost_s: float) -> str:
        return f"{format_duration(lost_s)} ({min(lost_s / seconds, 1):.0%})"

    if job["world_size"] > 1:
        waits = {row["rank"]: row["waited_seconds"] for row in rows}
        least, most = min(waits.values()), max(waits.values())
        line = f"waiting for other ranks took {lost(sum(waits.values()) / len(waits))} a rank"
        # The ranks that wait least are the ones that the others wait for.
        late = [rank for rank, waited in waits.items() if waited - least < (most - least) / 4]
        if late and most - least > max(_NOTABLE_SHARE * seconds, most / 2):
            line += f", mostly for {name_ranks(late)}"
        lines.append(line)
    inputs = {row["rank"]: row["input_seconds"] for row in rows if row.get("input_seconds")}
    if inputs and max(inputs.values()) > _NOTABLE_SHARE * seconds:
        usual = median_low([row.get("input_seconds") or 0 for row in rows])
        slow = [rank for rank, input_s in inputs.items() if input_s > 2 * usual]
        whose = f" on {name_ranks(slow)}" if slow else ""
        lines.append(
            f"waiting for data took {lost(max(inputs.values()) if slow else usual)}{whose}"
        )
    return lines
