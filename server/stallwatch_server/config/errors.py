"""The errors that reach users: at start, and in answer to a request."""


class SetupError(Exception):
    """The server cannot start like this. The message says what to change."""


class Refusal(Exception):
    """A request is turned down, and has changed nothing."""

    def __init__(self, status: int, reason: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(reason)
        self.status = status
        self.headers = headers or {}
