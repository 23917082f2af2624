"""The server's settings. Each is a key of the file and a variable, and some are flags too."""

import base64
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    SecretStr,
    model_validator,
)

from stallwatch_agent.wire.quantities import parse_duration, parse_share

T = TypeVar("T")
Right = Literal["report", "read", "admin"]
Table = dict[str, Any]
"""Keys and values as the user gave them."""


def _check_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{16,512}", token.get_secret_value()):
        raise ValueError("should be 16 to 512 characters without spaces: try openssl rand -hex 32")
    return token


def _check_url(value: str | SecretStr) -> str | SecretStr:
    url = value if isinstance(value, str) else value.get_secret_value()
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        raise ValueError("should be an address that starts with http:// or https://")
    return value


def signing_key(secret: SecretStr) -> bytes:
    """Decode a secret of Standard Webhooks. Raises ``ValueError``."""
    encoded = secret.get_secret_value().removeprefix("whsec_").rstrip("=")
    if not re.fullmatch(r"[A-Za-z0-9+/]{32,86}", encoded) or len(encoded) % 4 == 1:
        raise ValueError("should be whsec_ followed by the output of openssl rand -base64 32")
    return base64.b64decode(encoded + "==")


def split_listen(listen: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", listen)
    if not match or int(match[3]) > 65535:
        raise ValueError("should be HOST:PORT, such as 127.0.0.1:8642 or [::]:8642")
    return match[1] or match[2], int(match[3])


def _default_data_dir() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "stallwatch", "server")


Duration = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Share = Annotated[float, BeforeValidator(lambda value: parse_share(str(value)))]
Listen = Annotated[str, AfterValidator(lambda listen: split_listen(listen) and listen)]
Url = Annotated[str, AfterValidator(_check_url)]
SecretUrl = Annotated[SecretStr, AfterValidator(_check_url)]
SigningSecret = Annotated[SecretStr, AfterValidator(lambda secret: signing_key(secret) and secret)]
Token = Annotated[SecretStr, AfterValidator(_check_token)]
OneOrMore = Annotated[list[T], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]
ReceiverName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class Flag(NamedTuple):
    """Makes a setting a flag of ``serve``. A secret whose metavar is FILE has only its twin."""

    help: str
    metavar: str | None = None


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", hide_input_in_errors=True, allow_inf_nan=False, defer_build=True
    )


class UserToken(Section):
    user: Annotated[str, Field(min_length=1, max_length=256)]
    token: Token
    rights: OneOrMore[Right] = ["report", "read"]


class Limits(Section):
    report_bytes: PositiveInt = 16 * 2**20
    job_bytes: PositiveInt = 512 * 2**20
    ranks_per_job: PositiveInt = 131_072
    nodes_per_job: PositiveInt = 32_768
    jobs: PositiveInt = 10_000
    jobs_per_user: PositiveInt = 2_000
    reports_per_node_second: PositiveInt = 20
    requests_per_second: PositiveInt = 500
    metric_jobs: PositiveInt = 500
    metric_ranks_per_job: PositiveInt = 64
    metric_ranks: PositiveInt = 4_096


class ServerSettings(Section):
    listen: Annotated[Listen, Flag("Default: 127.0.0.1:8642.", "HOST:PORT")] = "127.0.0.1:8642"
    public_url: Annotated[Url | None, Flag("Where pages link to.", "URL")] = None
    tls_cert: Annotated[Path | None, Flag("Serve HTTPS with this chain.", "FILE")] = None
    tls_key: Annotated[Path | None, Flag("Its private key.", "FILE")] = None
    log_file: Annotated[Path | None, Flag("Log every decision and error here.", "FILE")] = None

    data_dir: Annotated[Path, Flag("Where its state is kept.", "DIR")] = _default_data_dir()
    database: Annotated[SecretStr | None, Flag("PostgreSQL instead of SQLite.", "URL")] = None
    retention: Annotated[Duration, Flag("How long history is kept.", "D")] = 90 * 86400.0
    linger: Duration = 300.0
    forget_after: Duration = 3600.0

    # Where one of these is not set, the diagnosis has its default.
    stall_after: Annotated[Duration | None, Flag("Page for an idle stall.", "D")] = None
    busy_after: Annotated[Duration | None, Flag("Page for a busy one.", "D")] = None
    imbalance: Annotated[Share, Field(gt=0, le=1000)] | None = None
    straggler_cost: Annotated[Share, Field(gt=0, le=1)] | None = None

    webhook: Annotated[SecretUrl | None, Flag("Post every page here.", "URL")] = None
    webhook_secret: Annotated[SigningSecret | None, Flag("Sign it with this.", "FILE")] = None
    notices: Annotated[bool, Flag("Post notices to it too.")] = False
    shadow: Annotated[bool, Flag("Record pages, and send none.")] = False
    operator_rank_hours: Annotated[float, Field(gt=0)] = 100.0
    receivers: Annotated[dict[ReceiverName, Table], Field(repr=False)] = {}
    """Each type of receiver checks its own table, in ``paging.registry.make_receivers``."""

    report_token: Annotated[Token | None, Flag("The token that may report jobs.", "FILE")] = None
    read_token: Annotated[Token | None, Flag("The token that may read them.", "FILE")] = None
    admin_token: Annotated[Token | None, Flag("The token that may manage them.", "FILE")] = None
    tokens: list[UserToken] = []
    job_token_key: Token | None = None
    munge: Annotated[bool, Flag("Accept MUNGE credentials.")] = False
    munge_socket: Path | None = None
    admins: OneOrMore[str] = []

    limits: Limits = Field(default_factory=Limits)

    config: Path = Path()
    """The file that was read, which names errors and is the base of paths. It is no key."""

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("tls_cert and tls_key go together: set both")
        if self.webhook and "webhook" in self.receivers:
            raise ValueError("the receiver name 'webhook' is taken by the webhook setting")
        if len(set(self._tokens())) < len(self._tokens()):
            raise ValueError("two tokens are equal, so their rights cannot be told apart")
        return self

    def _tokens(self) -> list[SecretStr]:
        shared = filter(None, (self.report_token, self.read_token, self.admin_token))
        return [*shared, *(entry.token for entry in self.tokens)]

    @property
    def is_guarded(self) -> bool:
        return self.munge or bool(self._tokens())
