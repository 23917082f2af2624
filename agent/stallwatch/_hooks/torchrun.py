"""torchrun starts no rank until it has met the other nodes, so that wait is its own."""

from __future__ import annotations

import functools

from stallwatch._guard import Hook, hide_wrapper
from stallwatch._record import record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOK = Hook("torchrun", communicates=False)


def _enter(stage: str) -> None:
    record.state(stage=stage)


def install(module: Any) -> None:
    real = module.SimpleElasticAgent._rendezvous

    @functools.wraps(real)
    def rendezvous(*arguments: Any, **options: Any) -> Any:
        HOOK.attempt(_enter, "joining")
        try:
            return real(*arguments, **options)
        except BaseException as error:
            hide_wrapper(error)
            raise
        finally:
            HOOK.attempt(_enter, "starting")

    module.SimpleElasticAgent._rendezvous = rendezvous
