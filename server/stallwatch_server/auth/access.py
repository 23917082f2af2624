"""Turns a credential into a caller, and says what that caller may do."""

import base64
import hmac
import logging
import os
import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from pydantic import SecretStr

from stallwatch_server.auth.leases import LEASE_PATTERN, under_lease
from stallwatch_server.auth.local_users import user_name
from stallwatch_server.auth.munge import Munge
from stallwatch_server.config.errors import Refusal
from stallwatch_server.config.network import digest_of
from stallwatch_server.config.settings import Right, ServerSettings

_log = logging.getLogger(__name__)
_KEY_BYTES = 32
_JOB_TOKEN = re.compile(
    rf"swj\.(report|read)\.([A-Za-z0-9_-]*)\.([A-Za-z0-9._-]+)(?:~{LEASE_PATTERN})?\.[0-9a-f]{{64}}"
)
_PERSONAL = "user:"
_RIGHTS = frozenset[Right](["report", "read"])
_ALL_RIGHTS = frozenset[Right](["report", "read", "admin"])

SHARED = "shared"
"""The owner of jobs that were reported with the site's token, or by an administrator with none."""


@dataclass(frozen=True, slots=True)
class Caller:
    name: str
    rights: frozenset[Right]
    owner: str = SHARED
    """Whose the jobs are that it reports."""
    job: str | None = None
    """The one job that it is good for."""

    @classmethod
    def for_job(cls, right: Right, owner: str, job_id: str) -> "Caller":
        return cls(f"job {job_id}", frozenset([right]), owner, job_id)

    @property
    def only_user(self) -> str | None:
        """The user whose jobs are all that it sees."""
        return None if "admin" in self.rights else proven_user(self.owner)

    def sees(self, job_id: str, owner: str, user: str) -> bool:
        if self.job is not None:
            return job_id == self.job and owner == self.owner
        return self.only_user in (None, user)

    def need_to_see(self, job_id: str, owner: str, user: str) -> None:
        if not self.sees(job_id, owner, user):
            raise unseen(job_id)

    def need(self, right: Right) -> None:
        if right not in self.rights and not (right == "read" and "admin" in self.rights):
            action = "administer" if right == "admin" else right
            raise Refusal(403, f"this token lacks the right to {action}")

    @property
    def may_manage(self) -> bool:
        """Whether it may acknowledge and silence, as users who run jobs may for their own."""
        is_user = self.job is None and self.only_user is not None and "report" in self.rights
        return is_user or "admin" in self.rights

    def need_to_manage(self) -> None:
        if not self.may_manage:
            self.need("admin")


def unseen(job_id: str) -> Refusal:
    """Refuse another's job in the same words as one that does not exist."""
    return Refusal(404, f"there is no job {job_id} that you may see")


def proven_user(owner: str) -> str | None:
    return owner.removeprefix(_PERSONAL) if owner.startswith(_PERSONAL) else None


def _load_key(path: Path) -> bytes:
    """Read the key that signs job tokens, or make it."""
    key = secrets.token_bytes(_KEY_BYTES)
    try:
        if path.exists() and len(kept := path.read_bytes()) == _KEY_BYTES:
            return kept
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(key)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        _log.error(
            "cannot keep %s (%s): job tokens will not outlive this run", path, error.strerror
        )
    return key


class Access:
    def __init__(self, settings: ServerSettings, more: dict[str, Caller] | None = None) -> None:
        callers = dict(more or {})
        shared: dict[Right, SecretStr | None] = {
            "report": settings.report_token,
            "read": settings.read_token,
            "admin": settings.admin_token,
        }
        for right, token in shared.items():
            if token:
                callers[token.get_secret_value()] = Caller(f"the {right} token", frozenset([right]))
        for entry in settings.tokens:
            caller = Caller(entry.user, frozenset(entry.rights), _PERSONAL + entry.user)
            callers[entry.token.get_secret_value()] = caller
        self._callers = {digest_of(token): caller for token, caller in callers.items()}
        self._munge = Munge(settings.munge_socket) if settings.munge else None
        self._admins = settings.admins
        self._key = b""
        if settings.is_guarded:
            given = settings.job_token_key and settings.job_token_key.get_secret_value().encode()
            self._key = given or _load_key(settings.data_dir / "token.key")
        self.is_open = not self._callers and not self._munge

    def local_caller(self, uid: int | None, path: str) -> Caller:
        """Identify a user of this host, where there are no tokens. Administrators name any user."""
        if path == "/metrics":
            return Caller("a scraper", frozenset(["read"]))
        if uid is None:
            raise Refusal(403, "the kernel does not say which user of this host is calling")
        user = user_name(uid)
        if uid in (0, os.geteuid()) or user in self._admins:
            return Caller(user, _ALL_RIGHTS)
        return Caller(user, _RIGHTS, _PERSONAL + user)

    async def identify(self, authorization: str) -> Caller:
        scheme, _, credential = authorization.partition(" ")
        scheme, credential = scheme.lower(), credential.strip()
        if scheme == "munge" and self._munge:
            try:
                user = await self._munge.user_of(credential)
            except ValueError as error:
                raise self._unknown(str(error)) from None
            return Caller(user, _ALL_RIGHTS if user in self._admins else _RIGHTS, _PERSONAL + user)
        if scheme != "bearer":
            raise self._unknown("this server needs a token")
        caller = self._callers.get(digest_of(credential)) or self._job_caller(credential)
        if caller is None:
            raise self._unknown("the token is not valid here")
        return caller

    def job_token(self, right: Right, owner: str, job_id: str, lease: str | None = None) -> str:
        """Sign a token for one job, so that checking it needs no database."""
        encoded_owner = base64.urlsafe_b64encode(owner.encode()).decode().rstrip("=")
        return self._sign(under_lease(f"swj.{right}.{encoded_owner}.{job_id}", lease))

    def _sign(self, claim: str) -> str:
        return f"{claim}.{hmac.digest(self._key, claim.encode(), 'sha256').hex()}"

    def _job_caller(self, token: str) -> Caller | None:
        match = _JOB_TOKEN.fullmatch(token)
        if match is None or not self._key:
            return None
        if not hmac.compare_digest(token, self._sign(token.rpartition(".")[0])):
            return None
        right: Right = "report" if match[1] == "report" else "read"
        owner = base64.urlsafe_b64decode(match[2] + "==").decode()
        return Caller.for_job(right, owner, match[3])

    def _unknown(self, reason: str) -> Refusal:
        schemes = "Bearer, Munge" if self._munge else "Bearer"
        return Refusal(401, reason, {"WWW-Authenticate": schemes})
