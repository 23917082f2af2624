"""Where the monitor writes what it must not forget."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from stallwatch_server.config.errors import Refusal
from stallwatch_server.config.settings import Right
from stallwatch_server.store.rows import Row, StoredJob, TableName

if TYPE_CHECKING:
    from sqlalchemy import Connection

T = TypeVar("T")


class Unavailable(Refusal):
    def __init__(self, reason: str = "the database is unavailable: try again later") -> None:
        super().__init__(503, reason, {"Retry-After": "5"})


class Journal:
    """This one keeps nothing: an embedded server ends with its job, and must start quickly.

    ``DurableJournal`` has a database behind it.
    """

    fault: str | None = None
    """Why the last write failed."""
    failures = 0
    replica: str | None = None
    """This server's name among those that share the database, if it can be shared."""

    @property
    def backlog(self) -> int:
        return 0

    def put(self, table: TableName, key: str, row: Row | None) -> None:
        """Insert or replace a row; ``None`` deletes it.

        What is put between two ``await``s is committed together.
        """

    async def flushed(self, timeout: float) -> bool:
        """Whether all that has been put is stored. It does not wait for a database that fails."""
        return True

    async def take_job(self, job_id: str, owner: str) -> StoredJob | None:
        """Load a job and, if it is that owner's, make it this server's. Raises ``Unavailable``."""
        return None

    async def find_promise(self, digest: str) -> tuple[Right, str, str] | None:
        """Its right, owner and job. Raises ``Unavailable``."""
        return None

    async def query(self, statement: Callable[["Connection"], T], timeout: float = 5.0) -> T | None:
        """Run in a transaction of its own. Raises ``Unavailable``."""
        return None
