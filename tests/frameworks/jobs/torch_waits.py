import weakref

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from gates import case, run_cases
from torch.distributed import all_reduce as imported_all_reduce
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
kept = {}


def pair():
    return [torch.ones(2), torch.ones(2)]


def wrapped(name, *layers, **options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), *layers)
    kept[name] = DistributedDataParallel(model, **options)
    return kept[name]


@case
def all_reduce(hold):
    hold()
    total = torch.ones(2)
    imported_all_reduce(total)
    assert total.tolist() == [2, 2]


@case
def async_handle(hold):
    hold()
    tensor = torch.ones(2)
    work = dist.all_reduce(tensor, async_op=True)
    work.wait()
    handle = weakref.ref(work)
    del work
    assert handle() is None, "the probe keeps handles alive"


@case
def future(hold):
    hold()
    dist.all_reduce(torch.ones(2), async_op=True).get_future().wait()


@case
def coalesced(hold):
    hold()
    with dist._coalescing_manager():
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(torch.ones(3))


@case
def broadcast(hold):
    hold()
    choice = [rank]
    dist.broadcast_object_list(choice, src=1)
    assert choice == [1]


@case
def reduce(hold):
    hold()
    dist.reduce(torch.ones(2), dst=0)


@case
def all_gather(hold):
    hold()
    dist.all_gather(pair(), torch.ones(2))


@case
def all_gather_into_tensor(hold):
    hold()
    dist.all_gather_into_tensor(torch.ones(4), torch.ones(2))


@case
def gather(hold):
    hold()
    dist.gather(torch.ones(2), pair() if rank == 1 else None, dst=1)


@case
def scatter(hold):
    hold()
    dist.scatter(torch.ones(2), pair() if rank == 0 else None, src=0)


@case
def reduce_scatter(hold):
    hold()
    dist.reduce_scatter_tensor(torch.ones(2), torch.ones(4))


@case
def all_to_all(hold):
    hold()
    dist.all_to_all_single(torch.ones(2), torch.ones(2))


@case
def barrier(hold):
    hold()
    dist.barrier()


@case
def monitored_barrier(hold):
    hold()
    dist.monitored_barrier()


@case
def send(hold):
    hold()
    (dist.recv if rank else dist.send)(torch.ones(2), 1 - rank, tag=7)


@case
def recv_from_anyone(hold):
    hold()
    if rank == 0:
        assert dist.recv(torch.ones(2)) == 1
    else:
        dist.send(torch.ones(2), 0)


@case
def batched_messages(hold):
    hold()
    messages = [dist.P2POp(op, torch.ones(2), 1 - rank) for op in (dist.irecv, dist.isend)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()


@case
def new_group(hold):
    kept["alone"] = dist.new_group([1])
    hold()
    kept["both"] = dist.new_group([0, 1])


@case
def sub_group(hold):
    if rank == 1:
        dist.barrier(kept["alone"])
    hold()
    dist.barrier(kept["both"])


@case
def functional_collective(hold):
    hold()
    total = functional.all_reduce(torch.ones(2), "sum", dist.group.WORLD)
    assert (total + 1).tolist() == [3, 3]


@case
def ddp_constructor(hold):
    hold()
    kept["plain"] = DistributedDataParallel(torch.nn.Linear(4, 4))


@case
def ddp_backward(hold):
    loss = kept["plain"](torch.ones(4)).sum()
    hold()
    loss.backward()
    torch.optim.SGD(kept["plain"].parameters(), lr=0.1).step()


@case
def ddp_rebuilds_buckets(hold):
    hold()
    kept["plain"](torch.ones(4)).sum().backward()


@case
def ddp_buffers(hold):
    model = wrapped("buffers", torch.nn.BatchNorm1d(4))
    hold()
    model(torch.ones(2, 4))


@case
def ddp_comm_hook(hold):
    model = wrapped("hooked")
    model.register_comm_hook(None, allreduce_hook)
    loss = model(torch.ones(4)).sum()
    hold()
    loss.backward()


@case
def ddp_static_graph(hold):
    loss = wrapped("static", static_graph=True)(torch.ones(4)).sum()
    hold()
    loss.backward()


@case
def ddp_join(hold):
    model = wrapped("joined")
    with Join([model]):
        for _ in range(2 * rank):
            hold()
            model(torch.ones(4)).sum().backward()


@case
def refused(hold):
    try:
        dist.group.WORLD.broadcast(torch.ones(2), 5)
    except (RuntimeError, ValueError):
        pass
    else:
        raise AssertionError("the error was swallowed")
    hold()
    dist.barrier()


run_cases(rank)
