"""Trains on many kinds of loader, and prints a checksum of all that it saw and learnt."""

import copy
import hashlib
import pickle
import random
import traceback
import warnings
import weakref

import numpy
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import stallwatch

warnings.simplefilter("always")
random.seed(0)
numpy.random.seed(0)
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(5, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
rows = torch.randn(40, 5)
seen = hashlib.sha256()


class Noisy(Dataset):
    def __len__(self):
        return len(rows)

    def __getitem__(self, index):
        return {"x": rows[index] + torch.rand(5), "name": f"sample {index}"}


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(12))


class Liar(Stream):
    def __len__(self):
        return 3


class Refuser(Stream):
    def __len__(self):
        return 1 // 0


class ShufflesToCount:
    def __iter__(self):
        order = random.sample(range(40), 40)
        return (order[start : start + 8] for start in range(0, 40, 8))

    def __len__(self):
        return len(list(iter(self)))


class Opaque:
    def __init__(self, samples):
        self._x = torch.stack([sample["x"] for sample in samples])

    def __getitem__(self, key):
        return self._x


class Broken(Noisy):
    def __getitem__(self, index):
        raise KeyError(index)


def train(loader, stop_after=None):
    for number, batch in enumerate(loader):
        inputs = batch["x"]
        seen.update(inputs.numpy().tobytes())
        optimizer.zero_grad()
        model(inputs).square().mean().backward()
        optimizer.step()
        if number == stop_after:
            break


main = DataLoader(Noisy(), batch_size=4, shuffle=True, num_workers=1, persistent_workers=True)
train(main, stop_after=2)
for _ in range(3):
    train(main)  # <- main
train(DataLoader(Stream(), batch_size=4))
train(DataLoader(Liar(), batch_size=4))
train(DataLoader(Refuser(), batch_size=4))
train(DataLoader(Noisy(), batch_sampler=ShufflesToCount()))
train(DataLoader(Noisy(), batch_size=4, collate_fn=Opaque))
train(stallwatch.track(DataLoader(Noisy(), batch_size=8)))

for batches in (DataLoader(rows, batch_size=4), stallwatch.track(row + 1 for row in rows)):
    iterator = iter(batches)
    batch = next(iterator)
    batch.resize_(100)
    reference = weakref.ref(batch)
    del batch
    print("kept alive:", reference() is not None)

stream = stallwatch.track(iter(range(6)))
print(next(stream), [each for each, _ in zip(stream, "a", strict=False)], list(stream))
listed = stallwatch.track([1, 2])
print(len(listed), listed[1], list(listed), list(listed), list(reversed(listed)), 2 in listed)
print(pickle.loads(pickle.dumps(listed)), copy.deepcopy(listed), bool(stallwatch.track([])))
for wrong in (-1, "8", float("nan"), [1], torch.ones(2), 10**400):
    stallwatch.step(samples=wrong)
try:
    train(DataLoader(Broken()))
except KeyError:
    print(traceback.format_exc())

for parameter in model.parameters():
    seen.update(parameter.detach().numpy().tobytes())
print(seen.hexdigest(), random.random(), numpy.random.rand(), torch.rand(1).item())
