"""A real model on a real DataLoader, under DDP or Horovod. The script knows nothing of us."""

import contextlib
import sys
import time

import anyframework
import torch
from anyframework import CULPRIT, FRAMEWORK, MOMENT
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

variant = sys.argv[1]
world = anyframework.init()
model = torch.nn.Linear(6, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
if FRAMEWORK == "torch":
    model = torch.nn.parallel.DistributedDataParallel(model)
else:
    import horovod.torch as hvd

    optimizer = hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    return TensorDataset(*torch.randn(count, 7, generator=generator).split([6, 1], dim=1))


missing = 4 * MOMENT * (world.rank == CULPRIT)
if variant == "uneven":
    loader = DataLoader(samples(20_000 - missing, world.rank), batch_size=4, num_workers=1)
elif variant == "join":
    # Each rank has its own shard, so the indices are equal too.
    loader = DataLoader(samples(160 - missing, world.rank), batch_size=4)
elif variant == "no_sampler":
    torch.manual_seed(world.rank)
    loader = DataLoader(samples(160, 0), batch_size=4, shuffle=True)
else:
    dataset = samples(160 * world.size + 1, 0)
    sampler = DistributedSampler(dataset, world.size, world.rank)
    loader = DataLoader(dataset, batch_size=4, sampler=sampler)

joins = variant == "join" and FRAMEWORK == "torch"
for epoch in range(2):
    if variant == "sampler":
        sampler.set_epoch(epoch)
    with model.join() if joins else contextlib.nullcontext():
        for inputs, targets in loader:  # <- loop
            optimizer.zero_grad()
            (model(inputs) - targets).square().mean().backward()
            optimizer.step()
            time.sleep(0.04)
    if variant == "join" and FRAMEWORK != "torch":
        hvd.join()
world.finish()
