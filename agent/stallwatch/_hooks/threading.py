"""Once threads can exist, Python joins them before it runs any atexit handler."""

from __future__ import annotations

from stallwatch import _ending
from stallwatch._replacing import around, replace

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

HOOK = _ending.HOOK


def install(threading: Any) -> None:
    replace(threading, "_shutdown", around(HOOK, lambda *_: _ending.script_ended()))
