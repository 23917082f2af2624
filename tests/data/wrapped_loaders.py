"""Runs loops over loaders that wrap others, and prints what a sidecar reads of each at its end."""

import itertools
import json
import queue
import threading

import lightning
import torch
from accelerate.data_loader import prepare_data_loader, skip_first_batches
from accelerate.state import PartialState
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

from stallwatch._record import record
from stallwatch_agent.records.meters import Meter
from stallwatch_agent.records.reader import RecordReader

ROWS = torch.randn(20, 3)
PartialState(cpu=True)
seen, known = {}, set()


def look(name):
    """Note the loops that have begun since the last look."""
    reader = RecordReader(record.path)
    reader.refresh()
    seen[name] = []
    for entry in reader.meters.values():
        if entry.source == "loader" and entry.number not in known:
            known.add(entry.number)
            meter = Meter(reader, entry)
            meter.refresh()
            last = meter.passes()[-1]
            figures = last.figures.batches, last.figures.length, last.figures.samples
            seen[name].append([*figures, last.loop_has_ended, meter.loop()[1]])
    seen["notes"] = reader.facts.notes


def loop(name, loader, stop_after=None):
    for number, _ in enumerate(loader, 1):
        if number == stop_after:
            break
    look(name)
    kept.append(loader)


class Stream(IterableDataset):
    def __iter__(self):
        return iter(ROWS)


class Endless(DataLoader):
    """Keeps its workers from one epoch to the next."""

    def __init__(self):
        super().__init__(ROWS, batch_size=4, sampler=itertools.cycle(range(20)))
        self.batches = super().__iter__()

    def __len__(self):
        return 5

    def __iter__(self):
        for _ in range(len(self)):
            yield next(self.batches)


class Prefetcher:
    def __init__(self, batches):
        self.queue = queue.Queue()
        thread = threading.Thread(target=lambda: [*map(self.queue.put, batches)])
        thread.start()
        thread.join()

    def __next__(self):
        if self.queue.empty():
            raise StopIteration
        return self.queue.get()


class Prefetching(DataLoader):
    def __iter__(self):
        return Prefetcher(super().__iter__())


class Listed(DataLoader):
    def __iter__(self):
        return iter(list(super().__iter__()))


class Unseen(DataLoader):
    class Nothing:
        __slots__ = ()

        def __next__(self):
            raise StopIteration

    def __iter__(self):
        return self.Nothing()


class Model(lightning.LightningModule):
    def __init__(self, name, look_at):
        super().__init__()
        self.layer, self.name, self.look_at = torch.nn.Linear(3, 1), name, look_at

    def training_step(self, batch, index):
        if index + 1 == self.look_at:
            look(self.name)
        return self.layer(batch).sum()

    def on_train_epoch_end(self):
        if not self.look_at:
            look(self.name)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(name, data, look_at=None):
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
    trainer.fit(Model(name, look_at), DataLoader(data, batch_size=4))


def prepared(**options):
    return prepare_data_loader(DataLoader(ROWS, batch_size=4), **options)


kept = []
loop("accelerate", prepared(num_processes=2, process_index=0))
loop("accelerate, left in its last batch", prepared(), 5)
loop("accelerate, left early", prepared(use_stateful_dataloader=True), 2)
loop("accelerate, resumed", skip_first_batches(prepared(), 2))
loop("dispatched", prepared(dispatch_batches=True, put_on_device=True), 4)
loop("stateful", stateful := StatefulDataLoader(ROWS, batch_size=4, num_workers=1), 2)
(resumed := StatefulDataLoader(ROWS, batch_size=4, num_workers=1)).load_state_dict(
    stateful.state_dict()
)
loop("stateful, resumed", resumed)
loop("endless", Endless())
loop("prefetching", Prefetching(ROWS, batch_size=4), 2)
loop("listed", Listed(ROWS, batch_size=4), 2)
loop("unseen", Unseen(ROWS))
Prefetcher(DataLoader(ROWS, batch_size=4))
look("helper thread")
fit("lightning", ROWS)
fit("lightning, in a stream's last batch", Stream(), 5)
fit("lightning, in a stream", Stream(), 2)
print(json.dumps(seen))
