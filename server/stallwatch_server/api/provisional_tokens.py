"""Tokens that ``run`` made up for a job, because the server was away when the job began.

The ranks' environment cannot be changed later, so ``run`` vouches for them once it gets through.
"""

from stallwatch_server.auth.access import Caller
from stallwatch_server.config.settings import Right
from stallwatch_server.store.journal import Journal

_CACHED = 100_000


class Promises:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._callers: dict[str, Caller] = {}

    def add(self, digest: str, right: Right, owner: str, job_id: str) -> None:
        self._journal.put("promises", digest, {"job_id": job_id, "owner": owner, "may": right})
        self._remember(digest, right, owner, job_id)

    def known(self, digest: str) -> Caller | None:
        return self._callers.get(digest)

    async def find(self, digest: str) -> Caller | None:
        """Raises ``Unavailable``."""
        if digest not in self._callers and (stored := await self._journal.find_promise(digest)):
            self._remember(digest, *stored)
        return self._callers.get(digest)

    def _remember(self, digest: str, right: Right, owner: str, job_id: str) -> None:
        if len(self._callers) >= _CACHED:
            del self._callers[next(iter(self._callers))]
        self._callers[digest] = Caller.for_job(right, owner, job_id)
