"""Takes a step counter from the command's output, which passes through unchanged."""

import contextlib
import fcntl
import os
import re
import select
import termios
import threading
from collections.abc import Callable

_LONGEST_LINE = 4096
_LINE_END = re.compile(rb"[\r\n]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_POLL_S = 0.25


class StepCounter:
    """Counts matching lines. With a group in the pattern, only those where it has changed."""

    def __init__(self, pattern: re.Pattern[str], on_step: Callable[[int], None]) -> None:
        self._pattern = pattern
        self._on_step = on_step
        self._last: object = None
        self._steps = 0

    def read(self, line: bytes) -> None:
        match = self._pattern.search(_COLOUR.sub("", line.decode("utf-8", "replace")))
        if match is None or (match.groups() and match.groups() == self._last):
            return
        self._last = match.groups()
        digits = re.sub("[,_]", "", match[1] or "") if match.groups() else ""
        told = int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 14 else 0
        # A counter that starts again in each epoch is still progress.
        self._steps = max(self._steps + 1, told)
        self._on_step(self._steps)


def _channel(target: int) -> tuple[int, int]:
    """A terminal for a terminal, so that the command colours and buffers as it would."""
    if not os.isatty(target):
        return os.pipe()
    reader, writer = os.openpty()
    attributes = termios.tcgetattr(writer)
    attributes[1] &= ~termios.OPOST
    termios.tcsetattr(writer, termios.TCSANOW, attributes)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer


def _pump(source: int, target: int, counter: StepCounter, is_over: threading.Event) -> None:
    rest = b""
    # A closed terminal reads as an error. Closing the source passes a broken pipe on.
    with contextlib.suppress(OSError), open(source, "rb", buffering=0) as stream:
        while True:
            was_over = is_over.is_set()
            if not select.select([source], [], [], _POLL_S)[0]:
                if was_over:
                    return  # Something that the command left running holds the channel open.
                continue
            if not (chunk := stream.read(65536)):
                return
            unwritten = memoryview(chunk)
            while unwritten:
                try:
                    unwritten = unwritten[os.write(target, unwritten) :]
                except BlockingIOError:
                    select.select([], [target], [])
            *lines, rest = _LINE_END.split(rest + chunk)
            rest = rest[-_LONGEST_LINE:]
            for line in lines:
                counter.read(line[-_LONGEST_LINE:])


class Tap:
    def __init__(self, counter: StepCounter) -> None:
        # One channel for both keeps their order, where they go to the same place.
        targets = (1,) if os.path.sameopenfile(1, 2) else (1, 2)
        channels = [_channel(target) for target in targets]
        self.outputs = (channels[0][1], channels[-1][1])
        self._is_over = threading.Event()
        self._threads = [
            threading.Thread(
                target=_pump, args=(reader, target, counter, self._is_over), daemon=True
            )
            for (reader, _), target in zip(channels, targets, strict=True)
        ]

    def start(self) -> None:
        """Call once the command has its ends."""
        for descriptor in set(self.outputs):
            os.close(descriptor)
        for thread in self._threads:
            thread.start()

    def drain(self) -> None:
        self._is_over.set()
        for thread in self._threads:
            thread.join()
