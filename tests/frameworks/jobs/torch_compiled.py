"""Prints what the compiler made of each function."""

import os

import torch
import torch.distributed as dist
from gates import case, run_cases
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
kept = []


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def report(name):
    breaks, graphs = sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"]
    os.write(1, f"result {name} {rank}: {breaks} breaks {graphs} graphs\n".encode())
    counters.clear()


@case
def whole_graph(hold):
    def total(x):
        doubled = x * 2
        dist.all_reduce(doubled)
        return doubled + 1

    total = compiled(total, fullgraph=True)
    hold()
    assert total(torch.ones(2)).tolist() == [5, 5]
    report("whole_graph")


@case
def around_a_handle(hold):
    def total(x):
        doubled = x * 2
        work = dist.all_reduce(doubled, async_op=True)
        work.wait()
        dist.barrier()
        return doubled + 1

    hold()
    assert compiled(total)(torch.ones(2)).tolist() == [5, 5]
    report("around_a_handle")


@case
def training_step(hold):
    layers = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model = DistributedDataParallel(layers)
    kept.append(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(x):
        optimizer.zero_grad()
        model(x).sum().backward()
        optimizer.step()

    step = compiled(step)
    step(torch.ones(2, 2))
    hold()
    for _ in range(3):
        step(torch.ones(2, 2))
    report("training_step")


run_cases(rank)
