"""Trains with what is built on torch.distributed, and prints the weights that it arrives at."""

import os

import accelerate
import lightning
import torch
import torch.distributed as dist
from gates import case, run_cases
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

rank = int(os.environ["RANK"])
torch.manual_seed(0)
data = torch.randn(16, 4)


def layers():
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4))


def train(name, model, forward, hold):
    """``forward`` gives each case a line of its own."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    hold()
    for batch in data[rank::2].split(4):
        loss = forward(batch)
        loss.backward()
        optimizer.step()
    report(name, loss)


def report(name, loss):
    os.write(1, f"result {name} {rank} {loss.item()!r}\n".encode())


@case
def lightning_fit(hold):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = layers()

        def training_step(self, batch):
            hold()
            loss = self.layers(batch).square().mean()
            self.log("loss", loss, sync_dist=True)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        default_root_dir=os.environ["GATES"],
    )
    trainer.fit(Module(), DataLoader(data, batch_size=4))
    report("lightning", trainer.callback_metrics["loss"])


@case
def accelerate_loop(hold):
    accelerator, model = accelerate.Accelerator(cpu=True), layers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, batch_size=4))
    for batch in loader:
        loss = model(batch).square().mean()
        hold()
        accelerator.backward(loss)
        optimizer.step()
    report("accelerate", accelerator.gather(loss.detach()).sum())


@case
def fsdp(hold):
    model = FullyShardedDataParallel(layers(), device_id=torch.device("cpu"))
    train("fsdp", model, lambda batch: model(batch).square().mean(), hold)


@case
def fsdp2(hold):
    model = fully_shard(layers(), mesh=init_device_mesh("cpu", (2,)))
    train("fsdp2", model, lambda batch: model(batch).square().mean(), hold)


@case
def tensor_parallel(hold):
    plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
    model = parallelize_module(layers(), init_device_mesh("cpu", (2,)), plan)
    train("tensor", model, lambda batch: model(batch).square().mean(), hold)


@case
def pipeline(hold):
    stage = PipelineStage(layers()[rank], rank, 2, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=torch.nn.functional.mse_loss)
    for is_held in (False, True):
        if is_held:
            hold()
        if rank == 0:
            schedule.step(data)
        else:
            schedule.step(target=data)
    dist.barrier()


run_cases(rank)
