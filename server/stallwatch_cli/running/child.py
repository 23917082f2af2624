"""Runs the command so that it cannot tell: same terminal, descriptors, signals and status."""

import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from stallwatch_agent import mount
from stallwatch_agent.process import procfs
from stallwatch_cli.messages import tell

CANCELLING = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
_FORWARDED = CANCELLING | {
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGWINCH,
    signal.SIGTSTP,
    signal.SIGCONT,
    signal.SIGURG,
    signal.SIGXCPU,
    signal.SIGABRT,
    *range(signal.SIGRTMIN, signal.SIGRTMAX + 1),
}
_AWAITED = _FORWARDED | {signal.SIGCHLD}
_BYSTANDER_DELAY_S = 0.03


def original_environment() -> dict[str, str]:
    """The environment as this process was given it, without the locale that Python adds."""
    environment = dict(os.environ)
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = dict(entry.partition(b"=")[::2] for entry in file.read().split(b"\0"))
        environment.pop("LC_CTYPE", None)
        if b"LC_CTYPE" in given:
            environment["LC_CTYPE"] = os.fsdecode(given[b"LC_CTYPE"])
    return environment


def cannot_run(command: Sequence[str], error: OSError) -> NoReturn:
    """Say why, and exit with the status that a shell would give."""
    is_missing = error.errno == errno.ENOENT
    reason = "command not found" if is_missing else error.strerror
    tell(f"{command[0]}: {reason}")
    sys.exit(127 if is_missing else 126)


def become(command: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process with the command."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], mount.fill_in(command), environment)
    except OSError as error:
        if error.errno == errno.ENOEXEC:
            become(_through_shell(command), environment)
        cannot_run(command, error)


def _through_shell(command: Sequence[str]) -> list[str]:
    """Wrap a script that has no ``#!`` line."""
    return ["/bin/sh", "-c", '"$@"', "sh", *command]


def exit_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
    os._exit(status if status >= 0 else 128 - status)


class _Bystander:
    """Tells a signal to ``run`` alone from one to the whole group, which the command has had.

    A launcher takes a second Ctrl-C as an order to abort, so that one must not be forwarded.
    This process blocks all signals, and so keeps showing those that the group was sent.
    """

    def __init__(self) -> None:
        self._process = self._start()

    @staticmethod
    def _start() -> subprocess.Popen[bytes] | None:
        try:
            hidden = subprocess.DEVNULL
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=hidden, stderr=hidden)
        except OSError:
            return None

    def has_had(self, number: int) -> bool:
        if self._process is None:
            return False
        time.sleep(_BYSTANDER_DELAY_S)
        pending = int(procfs.fields(f"/proc/{self._process.pid}/status").get("ShdPnd", "0"), 16)
        if pending and not signal.sigpending() & _FORWARDED:
            self.close()
            self._process = self._start()
        return bool(pending >> (number - 1) & 1)

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.communicate()


class Supervisor:
    """Starts the command and forwards signals. Make it before any thread: all must block them."""

    def __init__(self) -> None:
        self._ignores_children = signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        self._bystander = _Bystander()

    def _restore_signals(self) -> None:
        if self._ignores_children:
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_SETMASK, self._mask)

    def start(
        self, command: Sequence[str], environment: Mapping[str, str], outputs: Sequence[int] = ()
    ) -> subprocess.Popen[bytes]:
        try:
            return subprocess.Popen(
                mount.fill_in(command),
                env=environment,
                stdout=outputs[0] if outputs else None,
                stderr=outputs[-1] if outputs else None,
                close_fds=False,
                preexec_fn=self._restore_signals,
            )
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            return self.start(_through_shell(command), environment, outputs)

    def wait(
        self,
        child: subprocess.Popen[bytes],
        on_cancel: Callable[[], None] = lambda: None,
        on_tick: Callable[[], None] = lambda: None,
    ) -> int:
        while (status := child.poll()) is None:
            received = signal.sigtimedwait(_AWAITED, 0.5)
            if received is None:
                on_tick()
            elif received.si_signo in _FORWARDED:
                is_ignored = signal.getsignal(received.si_signo) == signal.SIG_IGN
                if received.si_signo in CANCELLING and not is_ignored:
                    on_cancel()
                self._forward(received.si_signo, child)
        if self.is_cancelled():
            on_cancel()
        return status

    @staticmethod
    def is_cancelled() -> bool:
        return bool(signal.sigpending() & CANCELLING)

    def _forward(self, number: int, child: subprocess.Popen[bytes]) -> None:
        with contextlib.suppress(ProcessLookupError):
            shares_group = os.getpgid(child.pid) == os.getpgrp()
            if not (self._bystander.has_had(number) and shares_group):
                child.send_signal(number)
        if number == signal.SIGTSTP:
            os.kill(os.getpid(), number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
            signal.pthread_sigmask(signal.SIG_BLOCK, [number])

    def close(self) -> None:
        self._bystander.close()
