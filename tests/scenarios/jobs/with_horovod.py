"""A whole training script under horovod.torch."""

import sys

import horovod.torch as hvd
import torch
import toy
from torch.nn.functional import cross_entropy

hvd.init()
rank, ranks = hvd.rank(), hvd.size()
model = toy.Net()
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.01),
    model.named_parameters(),
    backward_passes_per_step=2,
)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)
loader = toy.sharded_loader(rank, ranks, workers=1)


def learn(index, x, y):
    cross_entropy(model(x), y).backward()
    if index % 2:
        optimizer.step()
        optimizer.zero_grad()


def train_epoch():
    for index, (x, y) in enumerate(loader):
        learn(index, x, y)


def average(value, name):
    return hvd.allreduce(value, name=name).item()


@torch.no_grad()
def evaluate():
    losses = [cross_entropy(model(x), y) for x, y in toy.sharded_loader(rank, ranks, 3)]
    return average(sum(losses), "val_loss")


def healthy():
    for epoch in range(5):
        train_epoch()
        loss = evaluate()
        if rank == 0:
            torch.save({"model": model.state_dict(), "loss": loss}, f"{toy.OUT}/model.pt")
        flag = torch.tensor(int(rank == toy.CULPRIT and epoch == 3))
        if hvd.allreduce(flag, name="stop", op=hvd.Sum):
            break


def evaluates_on_rank_0():
    for _ in range(2):
        train_epoch()
        if rank == 0:
            print(evaluate())  # <- evaluate


def restores_on_rank_0():
    train_epoch()
    if rank == 0:
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)  # <- restore
    train_epoch()


def stops_on_one_rank():
    for index, (x, y) in enumerate(loader):
        learn(index, x, y)
        if toy.is_odd(rank, index):  # <- stop
            break
    print(evaluate())


def broadcasts_without_a_name():
    train_epoch()
    hvd.broadcast_object(0.5 if rank == 0 else None)  # <- object


globals()[sys.argv[1]]()
