"""An elastic job that loses its first host, so that the other ranks are renumbered."""

import os
import signal
import time

import horovod.torch as hvd
import torch

hvd.init()
model = torch.nn.Linear(4, 1)
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.01), model.named_parameters()
)


@hvd.elastic.run
def train(state):
    print(f"size={hvd.size()}", flush=True)
    for batch in range(state.batch, 20):
        if batch == 10 and os.environ["HOROVOD_HOSTNAME"] == "localhost":
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.zero_grad()
        model(torch.randn(4)).sum().backward()
        optimizer.step()
        state.batch = batch + 1
        state.commit()
        time.sleep(0.1)
    hvd.allreduce(torch.ones(1), name="accuracy")


train(hvd.elastic.TorchState(model, optimizer, batch=0))
