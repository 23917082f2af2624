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


def _open_pipe(target: int) -> tuple[int, int]:
    """Open a pipe; or a terminal for a terminal, so that the command colours as it would."""
    if not os.isatty(target):
        return os.pipe()
    reader, writer = os.openpty()
    attributes = termios.tcgetattr(writer)
    attributes[1] &= ~termios.OPOST
    termios.tcsetattr(writer, termios.TCSANOW, attributes)
    fcntl.ioctl(writer, termios.TIOCSWINSZ, fcntl.ioctl(target, termios.TIOCGWINSZ, bytes(8)))
    return reader, writer


class Tap:
    def __init__(self, pattern: re.Pattern[str], on_step: Callable[[int], None]) -> None:
        self._pattern = pattern
        self._on_step = on_step
        self._last: object = None
        self._steps = 0
        self._is_over = threading.Event()
        self._threads = []
        self.outputs = []
        # One pipe for both keeps their order, where they go to the same place.
        for target in (1,) if os.path.sameopenfile(1, 2) else (1, 2):
            reader, writer = _open_pipe(target)
            self.outputs.append(writer)
            pump = threading.Thread(target=self._pump, args=(reader, target), daemon=True)
            self._threads.append(pump)

    def start(self) -> None:
        """Begin to pass output on, once the command has its ends of the pipes."""
        for descriptor, thread in zip(self.outputs, self._threads, strict=True):
            os.close(descriptor)
            thread.start()

    def drain(self) -> None:
        self._is_over.set()
        for thread in self._threads:
            thread.join()

    def _pump(self, source: int, target: int) -> None:
        rest = b""
        # A closed terminal reads as an error. Closing the source passes a broken pipe on.
        with contextlib.suppress(OSError), open(source, "rb", buffering=0) as stream:
            while True:
                was_over = self._is_over.is_set()
                if not select.select([source], [], [], _POLL_S)[0]:
                    if was_over:
                        return  # Something that the command left running holds the pipe open.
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
                    self._count(line[-_LONGEST_LINE:])

    def _count(self, line: bytes) -> None:
        """Count a line that matches. With a group in the pattern, only if that has changed."""
        match = self._pattern.search(_COLOUR.sub("", line.decode("utf-8", "replace")))
        if match is None or (match.groups() and match.groups() == self._last):
            return
        self._last = match.groups()
        digits = re.sub("[,_]", "", match[1] or "") if match.groups() else ""
        told = int(digits) if digits.isascii() and digits.isdigit() and len(digits) < 14 else 0
        # A counter that starts again in each epoch is still progress.
        self._steps = max(self._steps + 1, told)
        self._on_step(self._steps)
