"""Both generations of FSDP, and distributed checkpoints."""

import sys
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import toy
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.functional import cross_entropy

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
model = toy.Net()
if sys.argv[2] == "1":
    layers = ModuleWrapPolicy([torch.nn.Linear])
    model = FullyShardedDataParallel(model, auto_wrap_policy=layers, device_id=torch.device("cpu"))
else:
    mesh = init_device_mesh("cpu", (ranks,))
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = toy.sharded_loader(rank, ranks, workers=1)
WHOLE = StateDictOptions(full_state_dict=True)


def train_epoch():
    for index, (x, y) in enumerate(loader):
        cross_entropy(model(x), y).backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()


@torch.no_grad()
def evaluate():
    return sum(cross_entropy(model(x), y) for x, y in toy.sharded_loader(rank, ranks, 3))


def healthy():
    saving, own_group = None, dist.new_group(backend="gloo")
    for epoch in range(4):
        train_epoch()
        dist.all_reduce(evaluate())
        if saving:
            saving.result()
        state, folder = get_model_state_dict(model), f"{toy.OUT}/epoch-{epoch}"
        if isinstance(model, FullyShardedDataParallel):
            dcp.save(state, checkpoint_id=folder)  # async_save cannot stage its shards on the CPU.
        else:
            saving = dcp.async_save(state, checkpoint_id=folder, process_group=own_group)
    if saving:
        saving.result()
    state = get_model_state_dict(model, options=WHOLE)
    if rank == 0:
        torch.save(state, f"{toy.OUT}/model.pt")


def gets_the_state_on_rank_0():
    train_epoch()
    if rank == 0:
        torch.save(model.state_dict(), f"{toy.OUT}/model.pt")  # <- state


def saves_on_rank_0():
    train_epoch()
    state = get_model_state_dict(model)
    if rank == 0:
        dcp.save(state, checkpoint_id=f"{toy.OUT}/last")  # <- save


def evaluates_on_rank_0():
    train_epoch()
    if rank == 0:
        print(evaluate())  # <- evaluate


def prints_a_norm_on_rank_0():
    train_epoch()
    if rank == 0:
        print(model.head.weight.norm().full_tensor())  # <- norm


def skips_a_module():
    """The expert is as large as the head, so their parameters pair."""
    for index, (x, y) in enumerate(loader):
        cross_entropy(model(x, use_expert=not toy.is_odd(rank, index)), y).backward()
        optimizer.step()


def saves_in_the_background_on_the_same_group():
    """The pauses decide the race: only on rank 0 does the saving thread submit first."""

    class SlowDisk(dcp.FileSystemWriter):
        def prepare_local_plan(self, plan):
            time.sleep(0 if rank == 0 else 2)
            return super().prepare_local_plan(plan)

    train_epoch()
    saving = dcp.async_save(get_model_state_dict(model), storage_writer=SlowDisk(f"{toy.OUT}/last"))
    time.sleep(2 if rank == 0 else 0)
    train_epoch()
    saving.result()


def drops_a_layer():
    def forward(x):
        for layer in model.children():
            if layer is model.expert and toy.is_odd(rank, index):  # <- drop
                continue
            x = layer(x)
        return x

    model.forward = forward
    for index, (x, y) in enumerate(loader):  # noqa: B007
        cross_entropy(model(x), y).backward()
        optimizer.step()


globals()[sys.argv[1]]()
dist.barrier()
dist.destroy_process_group()
