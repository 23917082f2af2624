"""Errors that are shown as one message, without a traceback."""

from dataclasses import dataclass


class UserError(Exception):
    """Something that a user can mend. Say what is wrong, then what to do."""


@dataclass(eq=False)
class ServerError(UserError):
    message: str
    status: int | None = None
    """The HTTP status, or ``None`` where no stallwatch server answered."""
    retry_after_s: float = 0.0

    def __str__(self) -> str:
        return self.message

    @property
    def may_pass(self) -> bool:
        return self.status is None or self.status == 429 or self.status >= 500
