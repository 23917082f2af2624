"""Shows torchrun as joining while it waits for the other nodes, before it starts any rank."""

from stallwatch._guard import Hook, Invocation
from stallwatch._record import record
from stallwatch._types import Any, Steps

HOOK = Hook("torchrun")


def _rendezvous(_: Invocation) -> Steps:
    record.state(stage="joining")
    yield
    record.state(stage="starting")


def install(module: Any) -> None:
    HOOK.wrap(module.SimpleElasticAgent, "_rendezvous", _rendezvous)
