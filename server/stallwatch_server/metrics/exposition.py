"""Prometheus's text format. Its client library takes ten times as long to write it."""

from collections import defaultdict
from collections.abc import Mapping


def labelled(**labels: str) -> str:
    """Made once for all series that have these labels."""
    pairs = (f'{name}="{_escaped(labels[name])}"' for name in sorted(labels))
    return "{" + ",".join(pairs) + "}"


def _escaped(text: str) -> str:
    return text.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")


class Exposition:
    def __init__(self, prefix: str, descriptions: Mapping[str, str]) -> None:
        self._prefix = prefix
        self._descriptions = descriptions
        self._lines: defaultdict[str, list[str]] = defaultdict(list)

    def add(self, name: str, value: float | None, labels: str = "") -> None:
        if value is not None:
            self._lines[name].append(f"{self._prefix}{name}{labels} {float(value)}\n")

    def encoded(self) -> bytes:
        text = []
        for name, description in self._descriptions.items():
            if lines := self._lines.get(name):
                family = self._prefix + name
                kind = "counter" if name.endswith("_total") else "gauge"
                text += [f"# HELP {family} {description}\n# TYPE {family} {kind}\n", *lines]
        return "".join(text).encode()
