"""Takes two NCCL ranks through known states, and saves what the flight recorder says in each."""

import json
import sys
import time

import anyframework
import torch
import torch.distributed as dist

rank = anyframework.init().rank
backend = dist.group.WORLD._get_backend(torch.get_default_device()).name()
host = dist.new_group(backend="gloo")
tensors = [torch.ones(1024) for _ in range(3)]
states = {}


def save(name):
    time.sleep(1.5)  # The watchdog looks at least once a second.
    native = torch._C._distributed_c10d
    if backend == "nccl":
        states[name] = json.loads(native._dump_nccl_trace_json(includeCollectives=False))
    else:
        states[name] = json.loads(native._dump_fr_trace_json(onlyActive=True, backend=backend))


def with_a_late_peer(name, submit):
    """Rank 0 submits first. Its state is saved while it is alone, and again after rank 1 came."""
    if rank == 0:
        handles = submit()
        save(f"{name}, pending")
    dist.barrier(host)
    if rank == 1:
        handles = submit()
    torch.cuda.synchronize()
    del handles
    save(f"{name}, complete")


def all_reduces():
    return [dist.all_reduce(tensor) for tensor in tensors[:2]]


def message():
    return dist.irecv(tensors[0], 1) if rank == 0 else dist.isend(tensors[0], 0)


def batch():
    pairs = zip((dist.isend, dist.irecv), tensors, strict=False)
    return dist.batch_isend_irecv([dist.P2POp(op, tensor, 1 - rank) for op, tensor in pairs])


save("nothing submitted")
for submit in (all_reduces, message, batch):
    submit()  # The first of each kind connects, which blocks the host.
    torch.cuda.synchronize()
    save(f"{submit.__name__}, connected")
    with_a_late_peer(submit.__name__, submit)
if rank == 0:
    found = {"torch": torch.__version__, "backend": backend, "gpu": "simulated"}
    if not anyframework.IS_SIMULATED:
        found.update(nccl=torch.cuda.nccl.version(), gpu=torch.cuda.get_device_name())
    with open(sys.argv[1], "w") as file:
        json.dump({**found, "states": states}, file)
dist.destroy_process_group()
