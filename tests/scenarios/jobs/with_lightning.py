"""Lightning's Trainer, under the package name in the second argument if there is one."""

import importlib
import os
import sys

import torch
import toy
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

pl = importlib.import_module([*sys.argv, "lightning.pytorch"][2])
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy = toy.Net(), MulticlassAccuracy(8)

    def training_step(self, batch, index):
        return cross_entropy(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        logits = self.net(batch[0])
        self.accuracy.update(logits, batch[1])
        self.log("val_loss", cross_entropy(logits, batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def loader(batches=toy.BATCHES, **options):
    return DataLoader(toy.samples(ranks, batches), toy.BATCH, **options)


def fit(model, data=None, **options):
    usual = {"max_epochs": 2, "enable_checkpointing": False, "logger": False}
    trainer = pl.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=ranks,
        default_root_dir=toy.OUT,
        **{**usual, **options},
    )
    trainer.fit(model, loader() if data is None else data, loader(3))
    return trainer


class Healthy(Classifier):
    def training_step(self, batch, index):
        loss = super().training_step(batch, index)
        self.log("loss", loss, sync_dist=True)
        if self.trainer.is_global_zero:
            self.log("index", float(index), rank_zero_only=True)
        if toy.is_odd(rank, index):
            return 0 * sum(p.sum() for p in self.parameters())
        return loss

    def on_validation_epoch_end(self):
        self.log("accuracy", self.accuracy.compute(), sync_dist=True)
        self.accuracy.reset()

    def on_train_epoch_end(self):
        stop = rank == toy.CULPRIT and self.current_epoch == 3
        self.trainer.should_stop = self.trainer.strategy.reduce_boolean_decision(stop, all=False)


def healthy():
    trainer = fit(
        Healthy(),
        loader(shuffle=True, num_workers=1),
        max_epochs=5,
        accumulate_grad_batches=2,
        enable_checkpointing=True,
        callbacks=[
            pl.callbacks.ModelCheckpoint(monitor="val_loss"),
            pl.callbacks.EarlyStopping("val_loss", patience=9),
        ],
    )
    trainer.save_checkpoint(f"{toy.OUT}/last.ckpt")


def saves_on_rank_0():
    class Saves(Classifier):
        def on_train_epoch_end(self):
            if self.trainer.is_global_zero:
                self.trainer.save_checkpoint(f"{toy.OUT}/epoch.ckpt")  # <- save

    fit(Saves())


def logs_on_rank_0():
    class Logs(Classifier):
        def on_train_batch_end(self, outputs, batch, index):
            if self.global_rank == 0 and index == toy.MOMENT:
                self.log("loss", outputs["loss"], sync_dist=True)  # <- log

    fit(Logs())


def logs_an_epoch_metric_on_one_rank():
    """The call submits nothing. Lightning syncs the value when the epoch ends."""

    class Logs(Classifier):
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            if toy.is_odd(rank, index):
                self.log("rare_loss", loss, on_step=False, on_epoch=True, sync_dist=True)
            return loss

    fit(Logs())


def computes_a_metric_on_rank_0():
    class Reports(pl.Callback):
        @pl.utilities.rank_zero_only
        def on_validation_end(self, trainer, module):
            if not trainer.sanity_checking:
                print(module.accuracy.compute())  # <- compute

    fit(Classifier(), callbacks=[Reports()])


def stops_on_one_rank():
    class Stops(Classifier):
        def on_train_batch_end(self, outputs, batch, index):
            if toy.is_odd(rank, index):
                self.trainer.should_stop = True

    fit(Stops())


def validates_on_rank_0():
    model = Classifier()
    trainer = fit(model, max_epochs=1)
    if trainer.is_global_zero:
        trainer.validate(model, loader(3))  # <- validate
    trainer.strategy.barrier()


def streams_its_own_files():
    fit(Classifier(), DataLoader(toy.Stream(rank), toy.BATCH))


globals()[sys.argv[1]]()
