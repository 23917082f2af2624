"""Trains until the file ``stop`` appears in its folder. The argument adds a fault."""

import os
import signal
import sys
import threading
import time

import anyframework
from anyframework import OUT

fault = sys.argv[1]
if fault == "first_try_only" and os.environ.get("SLURM_RESTART_COUNT"):
    fault = "short"
world = anyframework.init()
is_last = world.rank == world.size - 1
lock = threading.Lock()
lock.acquire()

if fault == "none":
    from mpi4py import MPI

    step = 0
    while not MPI.COMM_WORLD.allreduce(os.path.exists(os.path.join(OUT, "stop"))):
        time.sleep(0.05)
        step += 1
        if step == 20 and is_last:
            print("step", step, flush=True)
else:
    for _ in range(4 if is_last and fault in ("uneven", "first_try_only") else 5):
        world.allreduce("gradients")  # <- gradients
    if is_last and fault == "lock":
        lock.acquire()  # <- lock
    if is_last and fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    world.barrier()
    if is_last and fault == "exit_hang":
        threading.Thread(target=lock.acquire).start()
world.finish()
