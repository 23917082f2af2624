"""Imports what it can of the given modules, and says how callables in them behave.

Watched, it describes whatever the probe has replaced. Bare, it is told which those are.
"""

import contextlib
import copy
import importlib
import inspect
import json
import pickle
import re
import sys
import weakref
from pathlib import Path


def is_the_probes(value):
    value = value.__func__ if type(value) in (classmethod, staticmethod) else value
    is_function = type(value) is type(is_the_probes)
    home = value.__globals__.get("__name__") if is_function else type(value).__module__
    return str(home).startswith("stallwatch")


def find_replaced():
    seen = set()
    for name, module in sorted(sys.modules.items()):
        if name.startswith("stallwatch") or type(module) is not type(sys):
            continue
        for attribute, value in sorted(vars(module).items()):
            if is_the_probes(value):
                yield [name, attribute]
            elif issubclass(type(value), type) and id(value) not in seen:
                seen.add(id(value))
                members = vars(value).items()
                yield from ([name, attribute, key] for key, each in members if is_the_probes(each))


def binds(value):
    holder = type("Holder", (), {"member": value})()
    return getattr(holder.member, "__self__", None) is holder


def parameters(value):
    """The names of ``*args`` and ``**kwargs`` are nobody's concern."""
    found = inspect.getfullargspec(value)
    return found._replace(varargs=bool(found.varargs), varkw=bool(found.varkw))


def aspects(owner, name):
    value = getattr(owner, name)
    for attribute in ("__name__", "__qualname__", "__module__", "__doc__", "__annotations__"):
        yield attribute, lambda attribute=attribute: getattr(value, attribute)
    for ask in (
        *(inspect.signature, parameters, inspect.getdoc, inspect.getsource),
        *(inspect.isbuiltin, inspect.ismethod, inspect.isroutine, inspect.isgeneratorfunction),
        *(pickle.dumps, binds),
    ):
        yield ask.__name__, lambda ask=ask: ask(value)
    yield "unpickled", lambda: pickle.loads(pickle.dumps(value)) == value
    yield "copied", lambda: (copy.copy(value) == value, copy.deepcopy(value) == value)
    yield "as a key", lambda: getattr(owner, name) in {value}
    yield "weakly held", lambda: weakref.ref(value)() is value
    if inspect.isbuiltin(value):
        yield "repr", lambda: value
    if isinstance(owner, type):
        yield "inherited", lambda: getattr(type(owner)("Sub", (owner,), {}), name).__qualname__


def describe(path):
    owner = importlib.import_module(path[0])
    owner = getattr(owner, path[1]) if len(path) == 3 else owner
    answers = {}
    for aspect, ask in aspects(owner, path[-1]):
        try:
            answers[aspect] = re.sub("0x[0-9a-f]+", "", repr(ask()))
        except Exception as error:
            answers[aspect] = f"raises {type(error).__name__}"
    return answers


output, wanted, *modules = sys.argv[1:]
for each in modules:
    with contextlib.suppress(ImportError):
        importlib.import_module(each)
if "torch.distributed" in sys.modules:  # It is hooked when a job joins.
    dist = sys.modules["torch.distributed"]
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    if "stallwatch" in sys.modules:  # And these when it first uses a GPU.
        importlib.import_module("stallwatch._hooks.torch_syncs").use_device("cuda")
paths = json.loads(wanted) or list(find_replaced())
Path(output).write_text(json.dumps([[path, describe(path)] for path in paths]))
