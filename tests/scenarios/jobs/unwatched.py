"""One rank sheds the probe, by ``exec`` or in a ``child``, and keeps the others waiting a while."""

import os
import subprocess
import sys
import time

import anyframework
from anyframework import CULPRIT, MOMENT, PAUSE

how = sys.argv[1]
environment = os.environ
rank = int(environment.get("RANK") or environment.get("HOROVOD_RANK") or environment["PMI_RANK"])

if rank == CULPRIT and how != "shed":
    environment["PYTHONPATH"] = os.path.dirname(anyframework.__file__)
    again = [sys.executable, __file__, "shed"]
    if how == "exec":
        os.execv(sys.executable, again)
    sys.exit(subprocess.call(again, close_fds=False))

world = anyframework.init()
for step in range(MOMENT + 5):
    if step == MOMENT and world.rank == CULPRIT:
        time.sleep(PAUSE)
    world.allreduce("gradients")
world.finish()
