"""An elastic job that loses its first host, so that the other ranks are renumbered.

With an argument, the rank that is then number 1 later blocks, or leaves its loop early.
"""

import os
import signal
import sys
import threading
import time

import horovod.torch as hvd
import torch

fault = sys.argv[1] if sys.argv[1:] else None
hvd.init()
model = torch.nn.Linear(4, 1)
optimizer = hvd.DistributedOptimizer(
    torch.optim.SGD(model.parameters(), lr=0.01), model.named_parameters()
)


@hvd.elastic.run
def train(state):
    print(f"size={hvd.size()} rank={hvd.rank()} pid={os.getpid()}", flush=True)
    for batch in range(state.batch, 20):
        if batch == 10 and os.environ["HOROVOD_HOSTNAME"] == "localhost":
            os.kill(os.getpid(), signal.SIGKILL)
        if batch == 15 and hvd.rank() == 1:
            if fault == "block":
                threading.Event().wait()  # <- block
            if fault == "leave":
                break
        optimizer.zero_grad()
        model(torch.randn(4)).sum().backward()
        optimizer.step()
        state.batch = batch + 1
        state.commit()
        time.sleep(0.1)
    hvd.allreduce(torch.ones(1), name="accuracy")


train(hvd.elastic.TorchState(model, optimizer, batch=0))
