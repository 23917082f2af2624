"""The Trainer of transformers."""

import os
import sys

import torch
import toy
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainerCallback, TrainingArguments

rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


class Classifier(toy.Net):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def rows(batches):
    return [{"x": x, "labels": y} for x, y in toy.samples(ranks, batches)]


def trainer_with(*callbacks, batches=toy.BATCHES, kind=Trainer, **options):
    usual = {"num_train_epochs": 2, "logging_steps": 4, "save_strategy": "no"}
    arguments = TrainingArguments(
        f"{toy.OUT}/run",
        use_cpu=True,
        ddp_backend="gloo",
        report_to=[],
        per_device_train_batch_size=toy.BATCH,
        **{**usual, **options},
    )
    data = {"train_dataset": rows(batches), "eval_dataset": rows(4)}
    return kind(Classifier(), arguments, callbacks=list(callbacks), **data)


def healthy():
    class StopsTogether(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            flag = torch.tensor(int(rank == toy.CULPRIT and state.epoch > 3.5))
            control.should_training_stop = bool(trainer.accelerator.reduce(flag))

    class SkipsBadBatches(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **options):
            result = super().compute_loss(model, inputs, return_outputs, **options)
            if model.training and toy.is_odd(rank, self.state.global_step):
                return 0 * sum(p.sum() for p in model.parameters())
            return result

    trainer = trainer_with(
        StopsTogether(),
        kind=SkipsBadBatches,
        num_train_epochs=5,
        gradient_accumulation_steps=2,
        dataloader_num_workers=1,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
    )
    trainer.train()
    metrics = trainer.evaluate()
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(metrics)
    trainer.accelerator.end_training()


def evaluates_on_rank_0():
    trainer = trainer_with(num_train_epochs=1)
    trainer.train()
    if trainer.is_world_process_zero():
        print(trainer.evaluate())  # <- evaluate
    trainer.accelerator.wait_for_everyone()


def stops_on_one_rank():
    class TimeLimit(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if toy.is_odd(rank, state.global_step):
                control.should_training_stop = True

    trainer_with(TimeLimit()).train()  # <- stop


def saves_on_rank_0():
    class SavesOnRequest(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.is_world_process_zero and state.global_step == toy.MOMENT:
                control.should_save = True

    trainer_with(SavesOnRequest()).train()  # <- save


def predicts_in_a_callback():
    class ShowsExamples(TrainerCallback):
        def on_epoch_end(self, args, state, control, **_):
            if not state.is_world_process_zero:
                return
            print(trainer.predict(rows(1)).predictions)  # <- predict

    trainer = trainer_with(ShowsExamples())
    trainer.train()


def filters_its_own_rows():
    trainer_with(batches=toy.BATCHES - 2 * (rank == toy.CULPRIT), num_train_epochs=1).train()


def decides_to_stop_on_rank_0():
    class Monitor(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if not state.is_world_process_zero:  # <- decide
                return
            if state.global_step == toy.MOMENT:
                control.should_training_stop = True

    trainer_with(Monitor()).train()


globals()[sys.argv[1]]()
