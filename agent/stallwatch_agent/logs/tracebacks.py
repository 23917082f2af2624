"""Follows each writer's Python traceback, up to the exception that ends it."""

import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from stallwatch_agent.logs.frames import MAX_DEPTH, frame_at
from stallwatch_agent.logs.lines import Line, Phrases, Writer, remember
from stallwatch_agent.wire.process import Frame

_NAME = r"((?:\w+\.){0,8}\w{0,64}(?:Error|Exception|Exit|KeyboardInterrupt))"
_EXCEPTION = re.compile(rf"(?:^\s?|[:|)\]Z]\s){_NAME}(?::|\s*$)")
_EXCEPTION_ALONE = re.compile(rf" {_NAME}:")
_REST_OF_NAME = re.compile(r" ?[a-z_\d>]{1,64}")
_LAUNCHERS_OWN = ("ChildFailedError", "SignalException", "ProcessRaisedException")


@dataclass(slots=True)
class Traceback:
    frames: list[Frame] = field(default_factory=list)
    """Outermost first."""
    ended: bool = False
    may_be_wrapped: bool = False
    """The last line ended in a function's name."""

    @property
    def operation(self) -> str | None:
        """The collective that the user's innermost line has called."""
        operation = None
        for frame in self.frames:
            if "torch/autograd/" in frame.where:
                operation = "backward"
            elif "distributed_c10d.py:" in frame.where:
                operation = operation or frame.function
            elif frame.user:
                operation = None
        return operation


class Tracebacks:
    def __init__(self) -> None:
        self.of: dict[Writer, Traceback] = {}
        self._phrases = Phrases(
            {
                r"Traceback \(most recent call last\)": self._on_start,
                r'File ["“]([^"”]{1,300}?)["”], line (\d{1,9}), in ([\w<>]{0,64})': self._on_frame,
            }
        )

    def read(self, line: Line) -> str | None:
        """Return the exception that the line reports. An excerpt may lack the frames before it."""
        traceback, raised = self.of.get(line.writer), None
        if traceback and traceback.may_be_wrapped:
            traceback.may_be_wrapped = False
            if _REST_OF_NAME.fullmatch(line.text):
                cut = traceback.frames[-1]
                traceback.frames[-1] = replace(cut, function=cut.function + line.text.strip())
        if traceback and not traceback.ended:
            raised = _EXCEPTION.search(line.text[:200])
            traceback.ended = raised is not None
        elif line.is_tagged and traceback is None:
            raised = _EXCEPTION_ALONE.match(line.text)
        self._phrases.read(line)
        if raised and raised[1].endswith(_LAUNCHERS_OWN):
            self.of.pop(line.writer, None)
            return None
        return raised[1] if raised else None

    def forget(self) -> None:
        self._phrases.forget()
        self.of.clear()

    def _on_start(self, match: re.Match[str], line: Line) -> None:
        remember(self.of, line.writer, Traceback())

    def _on_frame(self, match: re.Match[str], line: Line) -> None:
        if line.writer not in self.of:
            self._on_start(match, line)
        traceback, frame = self.of[line.writer], frame_at(match[1], int(match[2]), match[3])
        traceback.ended = False
        traceback.frames.append(frame)
        del traceback.frames[:-MAX_DEPTH]
        traceback.may_be_wrapped = match.end() == len(match.string)
