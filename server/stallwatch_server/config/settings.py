"""What a server can be told. ``configuration`` reads it from a file, variables and flags."""

import base64
import binascii
import os
import re
from pathlib import Path
from typing import Annotated, Literal, Self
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
from stallwatch_server.diagnosis.model import Options, Severity
from stallwatch_server.document.model import Kind

Right = Literal["report", "read", "admin"]
MAIL_ADDRESS = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._+-]*@[A-Za-z0-9][A-Za-z0-9.-]*")


def _check_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid or not url.isprintable() or " " in url:
        raise ValueError("should be an address that starts with http:// or https://")
    return url


def _check_secret_url(url: SecretStr) -> SecretStr:
    _check_url(url.get_secret_value())
    return url


def _check_token(token: SecretStr) -> SecretStr:
    if not re.fullmatch(r"[!-~]{16,512}", token.get_secret_value()):
        raise ValueError("should be 16 to 512 characters without spaces: try openssl rand -hex 32")
    return token


def _check_signing_secret(secret: SecretStr) -> SecretStr:
    encoded = secret.get_secret_value().removeprefix("whsec_").rstrip("=")
    try:
        length = len(base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True))
    except (binascii.Error, ValueError):
        length = 0
    if not 24 <= length <= 64:
        raise ValueError("should be whsec_ followed by the output of openssl rand -base64 32")
    return secret


def _check_address(address: str) -> str:
    if not MAIL_ADDRESS.fullmatch(address.replace("{user}", "user")):
        raise ValueError("should be a mail address such as ops@example.org or {user}@example.org")
    return address


def split_listen(listen: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", listen)
    if not match or int(match[3]) > 65535:
        raise ValueError("should be HOST:PORT, such as 127.0.0.1:8642 or [::]:8642")
    return match[1] or match[2], int(match[3])


def _check_listen(listen: str) -> str:
    split_listen(listen)
    return listen


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _default_data_dir() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state, "stallwatch", "server")


Duration = Annotated[float, BeforeValidator(lambda value: parse_duration(str(value)))]
Share = Annotated[float, BeforeValidator(lambda value: parse_share(str(value)))]
Url = Annotated[str, AfterValidator(_check_url)]
SecretUrl = Annotated[SecretStr, AfterValidator(_check_secret_url)]
Token = Annotated[SecretStr, AfterValidator(_check_token)]
SigningSecret = Annotated[SecretStr, AfterValidator(_check_signing_secret)]
Address = Annotated[str, AfterValidator(_check_address)]
OneOrMore = BeforeValidator(_as_list)


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", hide_input_in_errors=True, allow_inf_nan=False, defer_build=True
    )


class Route(Section):
    """Which incidents a receiver gets. An empty list matches all; names are shell patterns."""

    audience: Literal["all", "owner", "operators"] = "all"
    jobs: Annotated[list[str], OneOrMore] = []
    users: Annotated[list[str], OneOrMore] = []
    partitions: Annotated[list[str], OneOrMore] = []
    accounts: Annotated[list[str], OneOrMore] = []
    kinds: Annotated[list[Kind], OneOrMore] = []
    severities: Annotated[list[Severity], OneOrMore] = ["page"]
    ca_file: Path | None = None


class WebhookSettings(Route):
    type: Literal["webhook"] = "webhook"
    url: SecretUrl
    secret: SigningSecret | None = None


class AlertmanagerSettings(Route):
    type: Literal["alertmanager"] = "alertmanager"
    urls: Annotated[list[SecretUrl], OneOrMore, Field(min_length=1)]


class SlackSettings(Route):
    type: Literal["slack"] = "slack"
    url: SecretUrl


class PagerDutySettings(Route):
    type: Literal["pagerduty"] = "pagerduty"
    routing_key: SecretStr
    url: Url = "https://events.pagerduty.com/v2/enqueue"


class EmailSettings(Route):
    type: Literal["email"] = "email"
    to: Annotated[list[Address], OneOrMore, Field(min_length=1)]
    sender: Address
    host: str = "localhost"
    port: Annotated[int, Field(ge=1, le=65535)] | None = None
    tls: Literal["starttls", "implicit", "none"] = "starttls"
    username: str | None = None
    password: SecretStr | None = None


ReceiverSettings = (
    WebhookSettings | AlertmanagerSettings | SlackSettings | PagerDutySettings | EmailSettings
)


class UserToken(Section):
    user: Annotated[str, Field(min_length=1, max_length=256)]
    token: Token
    rights: Annotated[list[Right], OneOrMore] = ["report", "read"]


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


class Settings(Section):
    listen: Annotated[str, AfterValidator(_check_listen)] = "127.0.0.1:8642"
    public_url: Url | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None

    data_dir: Path = Field(default_factory=_default_data_dir)
    database: SecretStr | None = None
    retention: Duration = 90 * 86400.0
    linger: Duration = 300.0
    forget_after: Duration = 3600.0

    stall_after: Duration = Options().stall_after
    busy_after: Duration = Options().busy_after
    imbalance: Annotated[Share, Field(gt=0, le=1000)] = Options().imbalance
    straggler_cost: Annotated[Share, Field(gt=0, le=1)] = Options().straggler_cost

    webhook: SecretUrl | None = None
    webhook_secret: SigningSecret | None = None
    notices: bool = False
    shadow: bool = False
    operator_rank_hours: Annotated[float, Field(gt=0)] = 100.0
    receivers: dict[
        Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,64}$")],
        Annotated[ReceiverSettings, Field(discriminator="type")],
    ] = {}

    report_token: Token | None = None
    read_token: Token | None = None
    admin_token: Token | None = None
    tokens: list[UserToken] = []
    job_token_key: Token | None = None
    munge: bool = False
    munge_socket: Path | None = None
    admins: Annotated[list[str], OneOrMore] = []

    limits: Limits = Field(default_factory=Limits)

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise ValueError("tls_cert and tls_key go together: set both")
        if self.webhook and "webhook" in self.receivers:
            raise ValueError("the receiver name 'webhook' is taken by the webhook setting")
        if len(set(self.all_tokens)) < len(self.all_tokens):
            raise ValueError("two tokens are equal, so their rights cannot be told apart")
        return self

    @property
    def all_tokens(self) -> list[SecretStr]:
        shared = (self.report_token, self.read_token, self.admin_token)
        return [token for token in shared if token] + [entry.token for entry in self.tokens]

    @property
    def is_guarded(self) -> bool:
        return self.munge or bool(self.all_tokens)

    @property
    def options(self) -> Options:
        return Options(self.stall_after, self.busy_after, self.imbalance, self.straggler_cost)

    @property
    def all_receivers(self) -> dict[str, ReceiverSettings]:
        receivers = dict(self.receivers)
        if self.webhook:
            receivers["webhook"] = WebhookSettings(
                url=self.webhook,
                secret=self.webhook_secret,
                severities=["page", "notice"] if self.notices else ["page"],
            )
        return receivers
