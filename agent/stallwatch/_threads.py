"""The job's threads. One that has not imported ``threading`` is spared the time that takes."""

from __future__ import annotations

import sys
from _thread import get_ident

TYPE_CHECKING = False
if TYPE_CHECKING:
    from threading import Thread


def main_ident() -> int:
    threading = sys.modules.get("threading")
    return threading.main_thread().ident if threading else get_ident()


def side_thread() -> Thread | None:
    """The calling thread, unless it is the main one or acts for it.

    A thread that ``threading`` did not start belongs to a framework, and so does.
    """
    threading = sys.modules.get("threading")
    if threading is None:
        return None
    thread: Thread | None = threading._active.get(get_ident())
    is_own = thread is not threading.main_thread() and type(thread).__name__ != "_DummyThread"
    return thread if is_own else None
