"""DeepSpeed, at the stage of ZeRO in the second argument."""

import sys

import deepspeed
import torch
import torch.distributed as dist
import toy
from torch.nn.functional import cross_entropy

# Otherwise it compiles an allreduce of its own for the CPU, which takes minutes.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
net = toy.Net()
zero = {
    "stage": int(sys.argv[2]),
    "reduce_bucket_size": 1000,
    "stage3_param_persistence_threshold": 0,
}
engine, *_ = deepspeed.initialize(
    model=net,
    optimizer=torch.optim.AdamW(net.parameters()),
    config={
        "train_micro_batch_size_per_gpu": toy.BATCH,
        "gradient_accumulation_steps": 2,
        "zero_optimization": zero,
    },
)
loader = toy.sharded_loader(rank, ranks, workers=1)


def train_epoch():
    for x, y in loader:
        engine.backward(cross_entropy(engine(x), y))
        engine.step()


@torch.no_grad()
def evaluate():
    return sum(cross_entropy(engine(x), y) for x, y in toy.sharded_loader(rank, ranks, 3))


def healthy():
    for _ in range(3):
        train_epoch()
        dist.all_reduce(evaluate())
        engine.save_checkpoint(f"{toy.OUT}/zero")
        with deepspeed.zero.GatheredParameters(net.head.weight):
            if rank == 0:
                print(net.head.weight.norm())


def saves_on_rank_0():
    """The first barrier in the save pairs with the others' last one."""
    for _ in range(2):
        train_epoch()
        if rank == 0:
            engine.save_checkpoint(f"{toy.OUT}/zero")  # <- save
        dist.barrier()


def evaluates_on_rank_0():
    train_epoch()
    if rank == 0:
        print(evaluate())  # <- evaluate


def gathers_parameters_on_rank_0():
    train_epoch()
    if rank == 0:
        with deepspeed.zero.GatheredParameters(net.head.weight):  # <- gather
            print(net.head.weight.norm())


def skips_a_module():
    for index, (x, y) in enumerate(loader):
        engine.backward(cross_entropy(engine(x, use_expert=not toy.is_odd(rank, index)), y))
        engine.step()


def skips_backward():
    for index, (x, y) in enumerate(loader):
        loss = cross_entropy(engine(x), y)
        if not toy.is_odd(rank, index):
            engine.backward(loss)  # <- backward
            engine.step()
        dist.all_gather([torch.empty(()) for _ in range(ranks)], loss.detach())


globals()[sys.argv[1]]()
dist.barrier()
dist.destroy_process_group()
