"""Loops written with Lightning Fabric."""

import os
import sys

import torch
import toy
from lightning.fabric import Fabric
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

ranks = int(os.environ["WORLD_SIZE"])
fabric = Fabric(accelerator="cpu", strategy="ddp", devices=ranks)
fabric.launch()
net = toy.Net()
model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.01))
train_loader, eval_loader = fabric.setup_dataloaders(
    DataLoader(toy.samples(ranks), toy.BATCH, shuffle=True, num_workers=1),
    DataLoader(toy.samples(ranks, 3), toy.BATCH),
)


def train_epoch():
    for index, (x, y) in enumerate(train_loader):
        accumulates = index % 2 == 0
        with fabric.no_backward_sync(model, enabled=accumulates):
            fabric.backward(cross_entropy(model(x), y))
        if not accumulates:
            optimizer.step()
            optimizer.zero_grad()


@torch.no_grad()
def evaluate():
    return fabric.all_reduce(sum(cross_entropy(model(x), y) for x, y in eval_loader))


def healthy():
    for epoch in range(5):
        train_epoch()
        fabric.print(evaluate())
        fabric.save(f"{toy.OUT}/epoch.ckpt", {"model": model})
        stop = fabric.global_rank == toy.CULPRIT and epoch == 3
        if fabric.all_reduce(int(stop), reduce_op="sum"):
            break


def saves_on_rank_0():
    """The barrier in the save pairs with the one that follows it."""
    for _ in range(2):
        train_epoch()
        if fabric.is_global_zero:
            fabric.save(f"{toy.OUT}/epoch.ckpt", {"model": model})  # <- save
        fabric.barrier()
        fabric.print(evaluate())


globals()[sys.argv[1]]()
