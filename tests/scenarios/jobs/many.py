"""Does more of something than the record holds, and then perhaps deadlocks."""

import os
import sys
import threading
import time

import numpy
from mpi4py import MPI

import stallwatch

world = MPI.COMM_WORLD
rank, other = world.rank, 1 - world.rank


def lines(count, line):
    return compile(f"{line}\n" * count, "generated.py", "exec")


def tags():
    exchange = lines(17, "world.sendrecv(0, other, step, source=other, recvtag=step)")
    for step in range(800):
        exec(exchange, globals(), {"step": step})


def communicators():
    for comm in [world.Dup() for _ in range(1100)]:
        comm.Barrier()


def reloads():
    for _ in range(9000):
        exec(lines(1, "world.Barrier()"))


def sites():
    exec(lines(9000, "world.Barrier()"))


def loaders():
    exec(lines(200, "for _ in stallwatch.track(range(3)): world.Barrier()"))


def threads():
    together = threading.Barrier(80)

    def talk():
        MPI.COMM_SELF.iprobe()
        MPI.COMM_SELF.send(0, MPI.PROC_NULL)
        with lock:
            MPI.COMM_SELF.Barrier()
        together.wait()

    lock, started = threading.Lock(), [threading.Thread(target=talk) for _ in range(80)]
    for thread in started:
        thread.start()
    for thread in started:
        thread.join()


def for_a_while(step):
    for _ in range(160):
        time.sleep(0.05)
        step()


def across():
    return world.Split(rank).Create_intercomm(0, world, other)


def intercommunicator():
    comm = across()
    for_a_while(lambda: comm.allreduce(1))
    comm.bcast(0, MPI.ROOT if rank else 0)
    comm.sendrecv(0, 0, source=0)
    comm.Merge().Barrier()


def spawned_worker():
    worker = world.Spawn(sys.executable, [__file__, "serve_the_parents"])
    for_a_while(lambda: worker.bcast(None))
    worker.Disconnect()


def workers_that_start_slowly():
    late = "import time; time.sleep(8); from mpi4py import MPI; MPI.Comm.Get_parent().Disconnect()"
    world.Barrier()
    world.Spawn(sys.executable, ["-c", late], 3).Disconnect()


def serve_the_parents():
    parents = MPI.Comm.Get_parent()
    for_a_while(lambda: parents.bcast(0, MPI.ROOT))
    parents.Disconnect()
    sys.exit()


def one_sided():
    window = MPI.Win.Create(numpy.zeros(1), comm=world)
    for_a_while(window.Fence)
    window.Free()


def broken_hook():
    for _ in range(3):
        world.Barrier()
    sys.modules["stallwatch._hooks.mpi4py.patching"].HOOK.fail(OSError("no room"))
    for_a_while(lambda: world.allreduce(1))
    print("passed the loop")


def then_other_collectives():
    if rank:
        world.Barrier()  # <- barrier
    else:
        world.allreduce(1)


def then_no_message():
    world.recv(source=other, tag=7)  # <- receive


def then_other_collectives_across():
    comm = across()
    if rank:
        comm.Barrier()  # <- across
    else:
        comm.allreduce(1)


def then_a_lock():
    threading.Event().wait()  # <- lock


def then_a_short_shard():
    for _ in stallwatch.track(range(50_000 - rank)):  # <- shard
        time.sleep(0.01)
        world.Barrier()


for name in sys.argv[1:]:
    globals()[name]()
os.write(1, b"done\n")
