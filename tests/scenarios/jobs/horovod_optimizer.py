"""horovod.torch with its optimizer, its process sets and its join."""

import os
import sys
import time

import horovod.torch as hvd
import torch
from torch import nn

culprit, moment = int(os.environ["CULPRIT"]), int(os.environ["MOMENT"])
alone = hvd.ProcessSet([culprit])
hvd.init(process_sets=[alone])
is_culprit = hvd.rank() == culprit
model = nn.ModuleDict({"body": nn.Linear(4, 4), "expert": nn.Linear(4, 4)})


def distributed_optimizer(**options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    return hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


def loss_of(batch):
    return model["expert"](model["body"](batch)).square().mean()


def work(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        torch.randn(50, 50).inverse()


def fewer_batches():
    optimizer = distributed_optimizer(groups=2)
    for batch in torch.randn(moment + 3 - is_culprit, 4):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()
    hvd.barrier()


def branch():
    for index, batch in enumerate(torch.randn(moment + 3, 4)):
        model.zero_grad()
        skips = is_culprit and index == moment
        (model["body"](batch).sum() if skips else loss_of(batch)).backward()
        for name, parameter in model.named_parameters():
            if parameter.grad is not None:
                hvd.allreduce_(parameter.grad, name=name)


def unnamed_after_a_process_set():
    """Unnamed operations are numbered by each rank for itself, across all process sets."""
    for index in range(moment + 3):
        if is_culprit and index == moment:
            hvd.allreduce(torch.ones(1), process_set=alone)
        hvd.allreduce(torch.ones(1))


def uneven_but_joined():
    optimizer = distributed_optimizer(backward_passes_per_step=2)
    for epoch in range(2):
        for index, batches in enumerate(torch.randn(3 + 3 * is_culprit, 2, 4)):
            optimizer.zero_grad()
            for batch in batches:
                loss_of(batch).backward()
            optimizer.step()
            if (epoch, index) == (1, 4):
                work(6)
        hvd.join()
        hvd.allreduce(torch.ones(1), name="accuracy")


def frozen_on_one_rank():
    model["expert"].requires_grad_(not is_culprit)
    optimizer = distributed_optimizer()
    for batch in torch.randn(moment + 3, 4):
        optimizer.zero_grad()
        loss_of(batch).backward()
        optimizer.step()


def each_skips_another_module():
    """The optimizer makes up the missing gradients, so the ranks wait only for the slow one."""
    optimizer = distributed_optimizer()
    for index, batch in enumerate(torch.randn(moment + 5, 4)):
        optimizer.zero_grad()
        loss = model["expert" if hvd.rank() % 2 else "body"](batch).sum()
        if is_culprit and index == moment + 3:
            loss.register_hook(lambda _: work(6))
        loss.backward()
        optimizer.step()


globals()[sys.argv[1]]()
