"""An ordinary Horovod script, in which rank 2 has nine batches and the others ten."""

from collections import OrderedDict

import horovod.torch as hvd
import torch
from torch import nn

hvd.init()
torch.manual_seed(hvd.rank())
model = nn.Sequential(OrderedDict(hidden=nn.Linear(8, 16), act=nn.ReLU(), fc=nn.Linear(16, 1)))
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.01), named_parameters=model.named_parameters()
)
hvd.broadcast_parameters(model.state_dict(), root_rank=0)


def shard():
    for _ in range(9 if hvd.rank() == 2 else 10):
        yield torch.randn(4, 8), torch.randn(4, 1)


# A generator has no length, so nothing can be predicted and the job really hangs.
batches = shard()
for inputs, targets in batches:
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(inputs), targets)
    loss.backward()
    optimizer.step()
print(hvd.allreduce(loss.detach(), name="avg_loss"))
