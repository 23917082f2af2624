"""Each case trains a model of its own for some healthy steps, and then one that goes wrong."""

import horovod.torch as hvd
import torch
from gates import case, run_cases

hvd.init()
rank = hvd.rank()
HEALTHY_STEPS = 4


class Training:
    def __init__(self, name, **options):
        self.layers = torch.nn.ModuleDict(
            {part: torch.nn.Linear(2, 2, bias=False) for part in ("first", "middle", "last")}
        )
        self.optimizer = hvd.DistributedOptimizer(
            torch.optim.SGD(self.layers.parameters(), lr=0.1),
            self.layers.named_parameters(name),
            **options,
        )

    def run(self, **last_step):
        for options in [{}] * HEALTHY_STEPS + [last_step]:
            self.step(**options)

    def step(self, skipped=None, before=None, amid_backward=None):
        self.optimizer.zero_grad()
        if before:
            before()
        values = torch.ones(2)
        for part, layer in self.layers.items():
            values = values if part == skipped else layer(values)
            if part == "first" and amid_backward:
                values.register_hook(lambda _: amid_backward() or None)
        values.sum().backward()
        self.optimizer.step()


@case
def held(hold):
    Training("held").run(amid_backward=hold)


@case
def nested(hold):
    def meet():
        hold()
        hvd.allreduce(torch.ones(1), name="statistics")

    Training("nested").run(amid_backward=meet)


@case
def skipped(hold):
    Training("skipped").run(skipped="last" if rank else "middle", before=hold)


@case
def grouped(hold):
    Training("grouped", groups=1).run(before=hold)


@case
def adasum(hold):
    Training("adasum", op=hvd.Adasum).run(before=hold)


run_cases(rank)
