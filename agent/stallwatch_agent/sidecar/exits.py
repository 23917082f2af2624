"""Notes the order in which processes exit: the first to go is the likeliest cause."""

import select
from collections.abc import Callable, Iterable

from stallwatch_agent.sidecar.watched import Watched

_OTHERS_FOLLOW_S = 0.02


class Exits:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        # It stays open, so that it keeps the order of exits while the sidecar is busy.
        self._poll = select.epoll()
        self._watched: dict[int, Watched] = {}

    def follow(self, processes: Iterable[Watched]) -> None:
        for watched in processes:
            descriptor = watched.handle.descriptor
            if descriptor is not None and self._watched.get(descriptor) is not watched:
                self._watched[descriptor] = watched
                self._poll.register(descriptor, select.EPOLLIN | select.EPOLLONESHOT)

    def sleep(self, timeout: float) -> None:
        """Sleep, and wake early if a process exits."""
        while events := self._poll.poll(timeout):
            for descriptor, _ in events:
                watched = self._watched[descriptor]
                if watched.exited_at is None:
                    watched.exited_at = self._clock()
                    watched.handle.state()  # A zombie still tells its status.
            timeout = _OTHERS_FOLLOW_S
