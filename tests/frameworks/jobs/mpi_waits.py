"""Rank 0 waits in each case in turn, until the test lets rank 1 through."""

import array
import os
import pickle
import time

from mpi4py import MPI
from mpi4py.MPI import COMM_WORLD as comm
from mpi4py.util import pkl5

rank, peer = comm.rank, 1 - comm.rank
copy, ring = comm.Dup(), comm.Create_cart([2], [True])
cases = []


def case(function):
    cases.append(function)


def numbers(length=2):
    return array.array("d", [rank + 1.0] * length)


@case
def allreduce_buffer():
    values = numbers()
    comm.Allreduce(MPI.IN_PLACE, values)
    assert list(values) == [3, 3]


@case
def allgather_pickle():
    assert comm.allgather(rank) == [0, 1]


@case
def bcast_by_keyword():
    assert comm.bcast(obj=rank, root=1) == 1


@case
def gather_to_root():
    assert comm.gather(rank) == (None if rank else [0, 1])


@case
def unbound_method():
    MPI.Comm.Barrier(comm)


@case
def split():
    comm.Split(0, -rank).Free()


@case
def derived():
    copy.Barrier()


@case
def cartesian():
    assert ring.neighbor_allgather(rank) == [peer, peer]


@case
def nonblocking():
    comm.Ibarrier().Wait()


@case
def any_source():
    comm.send("hello", 0, tag=5) if rank else comm.recv(source=MPI.ANY_SOURCE)


@case
def synchronous_send():
    comm.Recv(numbers(), 0) if rank else comm.Ssend(numbers(), 1)


@case
def exchange():
    assert comm.sendrecv(rank, peer, source=peer) == peer


@case
def waitall():
    assert MPI.Request.waitall([comm.irecv(source=peer), comm.isend(rank, peer)]) == [peer, None]


@case
def persistent():
    request = comm.Send_init(numbers(), 0) if rank else comm.Recv_init(numbers(), 1)
    for _ in range(2):
        request.Start()
        request.Wait()
    request.Free()


@case
def probe():
    if rank:
        comm.send("hello", 0)
    else:
        comm.probe(1)
        comm.recv(source=1)


@case
def subclass():
    assert pkl5.Intracomm(comm).bcast(rank, 1) == 1


for each in cases:
    while rank and not os.path.exists(os.path.join(os.environ["GATES"], f"gate-{each.__name__}")):
        time.sleep(0.01)
    each()

assert type(copy) is MPI.Intracomm and isinstance(ring, MPI.Cartcomm)
assert pickle.loads(pickle.dumps(comm)) is comm
assert MPI.Comm.f2py(copy.py2f()) == copy and MPI._addressof(copy)
print("script finished", flush=True)
