"""Once threads can exist, Python joins them before it runs any atexit handler."""

from __future__ import annotations

from stallwatch import _ending

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOK = _ending.HOOK


def install(threading: Any) -> None:
    shutdown = threading._shutdown

    def _shutdown() -> None:
        HOOK.attempt(_ending.script_ended)
        shutdown()

    threading._shutdown = _shutdown
    _ending.leave_atexit_alone()
