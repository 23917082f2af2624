"""DistributedDataParallel, with torchmetrics, ZeroRedundancyOptimizer and subgroups."""

import contextlib
import sys

import torch
import torch.distributed as dist
import toy
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
model = DistributedDataParallel(toy.Net())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = toy.sharded_loader(rank, ranks, workers=1)


def train_epoch(optimizer=optimizer):
    for index, (x, y) in enumerate(loader):
        accumulates = index % 2 == 0
        with model.no_sync() if accumulates else contextlib.nullcontext():
            cross_entropy(model(x), y).backward()
        if not accumulates:
            optimizer.step()
            optimizer.zero_grad()


def accuracy_metric():
    from torchmetrics.classification import MulticlassAccuracy

    return MulticlassAccuracy(8)


@torch.no_grad()
def evaluate(accuracy):
    accuracy.reset()
    for x, y in toy.sharded_loader(rank, ranks, 3):
        accuracy.update(model(x), y)


def log_losses(loss):
    dist.all_gather([torch.empty(()) for _ in range(ranks)], loss.detach())


def healthy():
    accuracy = accuracy_metric()
    for _ in range(4):
        train_epoch()
        evaluate(accuracy)
        value = accuracy.compute()
        if rank == 0:
            print(value)
            torch.save(model.module.state_dict(), f"{toy.OUT}/model.pt")
        dist.barrier()


def computes_a_metric_on_rank_0():
    """torchmetrics starts with a barrier, which pairs with the others' own."""
    accuracy = accuracy_metric()
    for _ in range(2):
        train_epoch()
        evaluate(accuracy)
        if rank == 0:
            print(accuracy.compute())  # <- compute
        dist.barrier()


def accumulates_on_one_rank():
    for index, (x, y) in enumerate(loader):
        with model.no_sync() if toy.is_odd(rank, index) else contextlib.nullcontext():
            loss = cross_entropy(model(x), y)
            loss.backward()  # <- no_sync
        optimizer.step()
        log_losses(loss)


def leaves_a_module_unused():
    for index, (x, y) in enumerate(loader):
        loss = cross_entropy(model(x, use_expert=not toy.is_odd(rank, index)), y)
        loss.backward()  # <- unused
        optimizer.step()
        log_losses(loss)


def skips_backward():
    for index, (x, y) in enumerate(loader):
        loss = cross_entropy(model(x), y)
        if not toy.is_odd(rank, index):
            loss.backward()  # <- backward
            optimizer.step()
        log_losses(loss)


def runs_out_of_patience():
    """Each rank judges by its own validation loss."""
    for epoch in range(3):
        train_epoch()
        if rank == toy.CULPRIT and epoch == 1:  # <- stop
            break


def consolidates_on_rank_0():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
    train_epoch(sharded)
    if rank == 0:
        sharded.consolidate_state_dict()  # <- consolidate
        torch.save(sharded.state_dict(), f"{toy.OUT}/optimizer.pt")


def members_alone_make_a_group():
    train_epoch()
    teachers = [each for each in range(ranks) if each != toy.CULPRIT]
    if rank in teachers:
        dist.barrier(dist.new_group(teachers))  # <- group
    metrics_group = dist.new_group(backend="gloo")
    dist.all_reduce(torch.ones(1), group=metrics_group)


globals()[sys.argv[1]]()
dist.barrier()
dist.destroy_process_group()
