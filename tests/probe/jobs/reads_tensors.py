"""Prints what becomes of a tensor's reading methods, wherever PyTorch looks at them."""

import os
import sys
import traceback

import torch
from torch._dynamo.utils import counters
from torch.overrides import TorchFunctionMode, get_overridable_functions

KNOWN = {torch.Tensor.item: "item", torch.Tensor.cpu: "cpu", torch.Tensor.tolist: "tolist"}
if not os.environ.get("STALLWATCH_DISABLE"):
    from stallwatch._hooks import torch_syncs

    torch_syncs.use_device(sys.argv[1])
    assert "item" in vars(torch.Tensor)


def reads(x):
    return x.cpu() * x.sum().item() + 1


def lists(x):
    return x + x.long().tolist()[0]


class Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in KNOWN:
            print("mode", KNOWN[function])
        return function(*args, **kwargs or {})


class Subclass(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        print("subclass", KNOWN.get(function))
        return super().__torch_function__(function, types, args, kwargs)


for scalars in (False, True):
    for function in (reads, lists):
        torch._dynamo.reset()
        counters.clear()
        with torch._dynamo.config.patch(capture_scalar_outputs=scalars):
            result = torch.compile(function, backend="aot_eager")(torch.ones(2))
        print(result, sum(counters["graph_break"].values()), counters["stats"]["unique_graphs"])

print(torch.jit.script(reads)(torch.ones(2)), torch.func.vmap(torch.Tensor.cpu)(torch.ones(2)))
with Mode():
    reads(torch.ones(2)).tolist()
print(reads(torch.ones(2).as_subclass(Subclass)).tolist())
print(KNOWN.keys() <= set(get_overridable_functions()[torch.Tensor]))
try:
    torch.ones(2).item()
except RuntimeError:
    print(traceback.format_exc())
