"""Runs the sidecar. A probe or ``run`` starts it, with the folder's lock on descriptor 9."""

import contextlib
import logging
import os
import shutil
import sys

from stallwatch import _node
from stallwatch_agent.sidecar.loop import Sidecar
from stallwatch_agent.sidecar.settings import read_settings
from stallwatch_agent.wire.log_file import start_log

_LOCK = 9
_LAST_LIFE = 3


def main(life: int, folder: str) -> None:
    with contextlib.suppress(OSError):
        os.setsid()
    start_log(os.environ.get("STALLWATCH_LOG_FILE"), "sidecar")
    try:
        sidecar = Sidecar(read_settings(os.environ), folder, _LOCK)
        if life > 1:
            sidecar.discovery.note("the sidecar died and was started again")
        sidecar.run()
    except Exception:
        logging.getLogger(__package__).exception("failed, in life %d of %d", life, _LAST_LIFE)
        if life >= _LAST_LIFE:
            shutil.rmtree(folder, ignore_errors=True)
        raise


main(int(sys.argv[1]), sys.argv[2] if sys.argv[2:] else _node.folder_for(os.environ))
