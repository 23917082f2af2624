"""Loops written with Accelerate."""

import sys

import torch
import toy
from accelerate import Accelerator
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

accelerator = Accelerator(cpu=True)
rank, ranks = accelerator.process_index, accelerator.num_processes
net = toy.Net()
model, optimizer, train_loader, eval_loader = accelerator.prepare(
    net,
    torch.optim.SGD(net.parameters(), lr=0.01),
    DataLoader(toy.samples(ranks), toy.BATCH, shuffle=True, num_workers=1),
    DataLoader(toy.samples(ranks, 3), toy.BATCH),
)


def learn(x, y):
    with accelerator.accumulate(model):
        accelerator.backward(cross_entropy(model(x), y))
        optimizer.step()
        optimizer.zero_grad()


def train_epoch():
    for x, y in train_loader:
        learn(x, y)


@torch.no_grad()
def evaluate():
    hits = []
    for x, y in eval_loader:
        hits.append(accelerator.gather_for_metrics(model(x).argmax(1) == y))
    return torch.cat(hits).float().mean()


def healthy():
    accelerator.gradient_accumulation_steps = 2
    for epoch in range(5):
        train_epoch()
        accelerator.print(evaluate())
        accelerator.save_state(f"{toy.OUT}/state")
        if rank == toy.CULPRIT and epoch == 3:
            accelerator.set_trigger()
        if accelerator.check_trigger():
            break


def evaluates_by_its_progress_bar():
    """A bar that is disabled does not count, so the condition is a rank guard in disguise."""
    from tqdm import tqdm

    bar = tqdm(disable=not accelerator.is_main_process)
    for x, y in train_loader:
        learn(x, y)
        bar.update()
        if bar.n == toy.MOMENT:
            accelerator.print(evaluate())  # <- evaluate


def stops_on_one_rank():
    for index, (x, y) in enumerate(train_loader):
        learn(x, y)
        if toy.is_odd(rank, index):  # <- stop
            break


def waits_under_a_guard():
    """The extra barrier pairs with the others' next one."""
    train_epoch()
    if accelerator.is_main_process:
        accelerator.wait_for_everyone()  # <- wait
        accelerator.save_model(model, f"{toy.OUT}/model")
    accelerator.wait_for_everyone()
    accelerator.print(evaluate())


def peeks_at_a_batch():
    """A prepared loader that shuffles shares its seed whenever it is started."""
    train_epoch()
    if accelerator.is_main_process:
        print(next(iter(train_loader)))  # <- peek
    accelerator.print(evaluate())


def skips_a_batch():
    for index, (x, y) in enumerate(train_loader):
        if toy.is_odd(rank, index):
            continue
        learn(x, y)


def streams_its_own_files():
    for x, y in DataLoader(toy.Stream(rank), toy.BATCH):
        learn(x, y)


globals()[sys.argv[1]]()
accelerator.wait_for_everyone()
accelerator.end_training()
