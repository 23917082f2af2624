"""Prints what ``torch.compile`` makes of functions that touch each kind of replaced callable."""

import atexit
import inspect
import sys

import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
world = dist.group.WORLD
batches = iter(torch.utils.data.DataLoader([1.0, 2.0]))


def waits(x):
    work = dist.all_reduce(x * 2, async_op=True)
    y = x + 1
    work.wait()
    return y * 3


def waits_for_a_future(x):
    future = dist.all_reduce(x * 2, async_op=True).get_future()
    return future.wait()[0] + 1


def waits_through_the_class(x):
    work = dist.all_reduce(x * 2, async_op=True)
    dist.Work.wait(work)
    return x + 1


def reads_a_loader(x):
    for batch in torch.utils.data.DataLoader([1.0, 2.0]):
        x = x * batch.float()
    return x


def reads_one_batch(x):
    return x * 2 + next(batches).float()


def exits(x):
    y = x * 2
    if y.numel():
        sys.exit(3)
    return y


def exits_by_its_data(x):
    if (x * 2).sum() > 0:
        sys.exit(3)


def names_exit(x):
    return x * len(sys.exit.__name__) + callable(sys.exit)


def registers(x):
    y = x * 2
    atexit.register(int)
    return y + 1


def calls_a_function_in_c(x):
    y = x * 2
    dist._broadcast_coalesced(world, [y], 1024, 0)
    return y + 1


def reads_a_signature(x):
    return x * len(inspect.signature(dist.destroy_process_group).parameters)


for function in (
    *(waits, waits_for_a_future, waits_through_the_class, reads_a_loader, reads_one_batch),
    *(exits, exits_by_its_data),
    *(names_exit, registers, calls_a_function_in_c, reads_a_signature),
):
    results = []
    for _ in range(2):
        try:
            results.append(torch.compile(function, backend="eager")(torch.ones(2)).tolist())
        except SystemExit as request:
            results.append(request.code)
    breaks, graphs = sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]
    print(function.__name__, results, f"{breaks} breaks, {graphs} graphs", sep="\t")
    counters.clear()
