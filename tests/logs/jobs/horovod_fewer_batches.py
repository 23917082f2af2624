"""Rank 1 has one batch fewer, and goes on to average a metric."""

import horovod.torch as hvd
import torch

hvd.init()
model = torch.nn.Linear(4, 1)
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters()
)
for _ in range(3 if hvd.rank() == 1 else 4):
    optimizer.zero_grad()
    model(torch.ones(4)).sum().backward()
    optimizer.step()
hvd.allreduce(torch.ones(1), name="accuracy")
