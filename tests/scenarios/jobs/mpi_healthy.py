"""States of a healthy MPI job that look like deadlocks. The argument says which."""

import sys
import threading
import time

from anyframework import PAUSE
from mpi4py import MPI

way = sys.argv[1]
comm = MPI.COMM_WORLD
rank, size = comm.rank, comm.size


def compute(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sum(range(10_000))


class SlowToUnpickle:
    def __getstate__(self):
        return True

    def __setstate__(self, state):
        compute(PAUSE)


comm.Barrier()
if way == "unpickling":
    if rank == 0:
        comm.send(SlowToUnpickle(), 1)
        comm.recv(source=1)
    elif rank == 1:
        comm.recv(source=0)
        comm.send("done", 0)
elif way == "gather":
    comm.gather(SlowToUnpickle() if rank == 1 else None)
elif way == "listeners":
    listener = threading.Thread(target=comm.recv, kwargs={"source": (rank - 1) % size})
    listener.start()
    compute(PAUSE)
    comm.send("stop", (rank + 1) % size)
    listener.join()
elif way == "late_thread":

    def send_later():
        compute(PAUSE)
        comm.send("go", (rank + 1) % size)

    threading.Thread(target=send_later).start()
    comm.recv(source=(rank - 1) % size)
elif way == "opposite_orders":
    first, second = comm.Dup(), comm.Dup()
    requests = [each.Ibarrier() for each in ((first, second) if rank else (second, first))]
    compute(PAUSE if rank else 0)
    MPI.Request.Waitall(requests)
elif way == "overlap":
    values = bytearray(8_000_000)
    request = comm.Iallreduce(MPI.IN_PLACE, values, MPI.BOR)
    compute(PAUSE if rank else 0)
    request.Wait()
elif way == "task_farm":
    if rank == 0:
        for _ in range(1, size):
            comm.recv(source=MPI.ANY_SOURCE)
    else:
        compute(PAUSE if rank == 1 else 0)
        comm.send("result", 0)
elif way == "leaves_first":
    if rank == 0:
        compute(PAUSE)
    MPI.Finalize()
