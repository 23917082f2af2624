"""Ranks that do not all arrive in one world. The argument says why."""

import os
import sys
import threading
import time

import anyframework
from anyframework import CULPRIT, FRAMEWORK, OUT

why = sys.argv[1]
environment = os.environ
rank = int(environment.get("RANK") or environment.get("HOROVOD_RANK") or environment["PMI_RANK"])

if why == "half":
    environment["WORLD_SIZE"] = str(2 * int(environment["WORLD_SIZE"]))
elif why == "twice" and rank == (CULPRIT + 1) % int(environment["WORLD_SIZE"]):
    environment["RANK"] = str(CULPRIT)
elif why == "other_size" and rank == CULPRIT:
    environment["WORLD_SIZE"] = str(int(environment["WORLD_SIZE"]) + 1)
elif why == "alone" and FRAMEWORK == "torch":
    import torch.distributed

    options = {"init_method": f"file://{OUT}/store{rank}", "rank": 0, "world_size": 1}
    connect = torch.distributed.init_process_group
    torch.distributed.init_process_group = lambda backend, **_: connect(backend, **options)
elif why == "alone":
    del environment["PMI_FD"]  # As under the launcher of another MPI.
elif why == "lock" and rank == CULPRIT:
    threading.Event().wait()  # <- lock
elif why == "exit" and rank == CULPRIT:
    sys.exit()

world = anyframework.init()
for _ in range(6000 if why == "alone" else 5):
    time.sleep(0.05)
    world.allreduce("gradients")
world.finish()
