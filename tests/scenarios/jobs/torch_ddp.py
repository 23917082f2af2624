"""DistributedDataParallel. Data comes from generators, so no length predicts anything."""

import contextlib
import os
import sys
import time

import anyframework
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

WIDTH = 600
"""With this the gradients fill more than one of DDP's buckets."""
layers = [nn.Linear(4, WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 4)]
layers.append(nn.BatchNorm1d(4))

dist.init_process_group(anyframework.torch_backend())
rank, size = dist.get_rank(), dist.get_world_size()
is_culprit, moment = rank == int(os.environ["CULPRIT"]), int(os.environ["MOMENT"])
model = DistributedDataParallel(nn.Sequential(*layers).to(torch.get_default_device()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def shard(count):
    for _ in range(count):
        yield torch.randn(2, 4)


def train(count):
    for batch in shard(count):
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()


def work(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        torch.randn(50, 50, device="cpu").inverse()


def fewer_batches():
    train(moment + 3 - is_culprit)
    dist.barrier()


def evaluates_through_the_wrapper():
    """DDP's forward pass broadcasts the buffers, so it is a collective."""
    for _ in range(2):
        train(moment)
        if is_culprit:
            with torch.no_grad():
                model(torch.randn(2, 4))  # <- evaluate
        dist.barrier()


def skips_backward():
    """On a GPU the gradients are exchanged from autograd's thread, which has no line of ours."""
    for index, batch in enumerate(shard(moment + 3)):
        loss = model(batch).square().mean()
        if not (is_culprit and index == moment):  # <- backward
            loss.backward()
            optimizer.step()
        dist.barrier()


def makes_a_group_alone():
    train(moment)
    if is_culprit:
        dist.new_group(list(range(size)))  # <- group
    dist.barrier()


def skips_a_sharded_layer():
    mesh = init_device_mesh(torch.get_default_device().type, (size,))
    body, expert = (fully_shard(nn.Linear(4, 4), mesh=mesh) for _ in range(2))
    for index, batch in enumerate(shard(moment + 3)):
        hidden = body(batch)
        if not (is_culprit and index == moment):
            hidden = expert(hidden)
        loss = hidden.sum()
        dist.all_reduce(loss.detach())
        loss.backward()


def uneven_but_joined():
    for epoch in range(2):
        with model.join():
            for index, batch in enumerate(shard(4 + 4 * is_culprit)):
                with contextlib.nullcontext() if index % 2 else model.no_sync():
                    model(batch).square().mean().backward()
                if (epoch, index) == (1, 5):
                    work(6)
        dist.barrier()


def handles_in_opposite_orders():
    groups = [dist.new_group(), dist.new_group()]
    first = dist.all_reduce(torch.ones(1), group=groups[is_culprit], async_op=True)
    if is_culprit:
        work(6)
    second = dist.all_reduce(torch.ones(1), group=groups[not is_culprit], async_op=True)
    first.wait()
    second.wait()


for name in sys.argv[1:]:
    globals()[name]()
dist.barrier()
dist.destroy_process_group()
