"""The JSON that a record holds. The job can write anything there, so all of it is checked."""

from typing import Literal

from stallwatch_agent.wire.base import Count, RankNumber, Struct, WorldSize
from stallwatch_agent.wire.ledger import Needs, Run
from stallwatch_agent.wire.report import Stage, Status


class FailureFact(Struct, frozen=True, kw_only=True):
    type: str
    message: str = ""
    where: str | None = None
    in_collective: bool = False
    at_ns: Count = 0


class CommandFact(Struct, frozen=True, kw_only=True):
    """What ``run`` knows of the command that it started."""

    pid: Count | None = None
    """``None`` until it has been started."""
    whole_job: bool = True
    counts_output: bool = False
    is_remote: bool = False
    """It starts ranks on other nodes, so its own idleness says nothing of the job."""
    status: Status | None = None
    cancelled_ns: Count | None = None
    patience_s: float = 3.0
    """How long ``run`` will wait for the last report to be delivered."""


class Facts(Struct, frozen=True, kw_only=True):
    pid: Count = 0
    namespace: Count | None = None
    stage: Stage = "starting"
    launch: str = ""
    launched_as: tuple[RankNumber, WorldSize] | None = None
    framework: str | None = None
    joined_as: tuple[RankNumber, WorldSize] | None = None
    generation: Count = 0
    elastic: bool = False
    worlds: tuple[int, ...] = ()
    failure: FailureFact | None = None
    asked_status: Status | None = None
    exit_site: int | None = None
    outliving: tuple[str, ...] = ()
    blind: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    command: CommandFact | None = None


class Kind(Struct, frozen=True, kw_only=True):
    kind: str


class SiteEntry(Struct, frozen=True, kw_only=True):
    number: int
    where: str
    function: str
    path: tuple[str, ...]


class GroupEntry(Struct, frozen=True, kw_only=True):
    cell: Count
    world: int
    key: str
    label: str
    pairing: Literal["order", "name"]
    members: tuple[Run, ...]


class CallEntry(Struct, frozen=True, kw_only=True):
    cell: Count
    group: Count
    site: int
    op: str
    needs: Needs
    peer: RankNumber | None
    tag: Count | None
    ordered: bool
    blocking: bool
    soft: bool
    computes: bool = False
    shape: str | None
    dtype: str | None


class SignatureEntry(Struct, frozen=True, kw_only=True):
    call: Count
    shape: str | None
    dtype: str | None
