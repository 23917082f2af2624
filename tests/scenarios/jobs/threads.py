"""DDP with threads and workers that fail or wait. The argument says which."""

import concurrent.futures
import os
import queue
import sys
import threading
import time

import anyframework
import torch
from anyframework import CULPRIT, MOMENT
from torch.utils.data import DataLoader, Dataset

variant = sys.argv[1]
world = anyframework.init()
LABELS = {"cat": 0.0}


class Rows(Dataset):
    def __len__(self):
        return MOMENT + 30

    def __getitem__(self, index):
        is_bad = variant != "slow" and world.rank == CULPRIT and index == MOMENT
        return torch.full((4,), LABELS["dog" if is_bad else "cat"])  # <- label


def prefetched(batches):
    ready = queue.Queue(2)

    def fill():
        for batch in batches:
            ready.put(batch)
        ready.put(None)

    threading.Thread(target=fill, name="prefetch", daemon=True).start()
    while (batch := ready.get()) is not None:
        yield batch


def train():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    loader = DataLoader(Rows(), num_workers=int(variant == "worker"))
    for batch in prefetched(loader) if variant == "prefetch" else loader:
        time.sleep(0.15 * (variant == "slow" and world.rank == CULPRIT))
        model(batch).sum().backward()
        optimizer.step()
    if world.rank == 0:
        torch.save(model.state_dict(), os.path.join(os.environ["OUT"], "model.pt"))


if variant in ("loop", "slow"):
    thread = threading.Thread(target=train, name="training")
    thread.start()
    thread.join()
elif variant == "pool":
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(train)
else:
    train()
if variant in ("slow", "pool"):
    time.sleep(0.5 * (world.rank == CULPRIT))
    torch.distributed.barrier()
world.finish()
