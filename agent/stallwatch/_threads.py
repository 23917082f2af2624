"""Lists the job's threads without the locks of ``threading``, which the job may be holding.

One that has not imported ``threading`` is spared the time that takes.
"""

from __future__ import annotations

import sys
from _thread import get_ident

from stallwatch._types import TYPE_CHECKING

if TYPE_CHECKING:
    from threading import Thread


def side_threads() -> dict[int, Thread]:
    """Return the living threads by ident, without the main one and those that act for it.

    A thread that ``threading`` did not start belongs to a framework, and so does.
    """
    threading = sys.modules.get("threading")
    return {
        ident: thread
        for ident, thread in dict(getattr(threading, "_active", ())).items()
        if thread is not threading._main_thread  # type: ignore[union-attr]
        and type(thread).__name__ != "_DummyThread"
    }


def side_thread() -> Thread | None:
    """Return the calling thread, if it is one of ``side_threads``."""
    return side_threads().get(get_ident())
