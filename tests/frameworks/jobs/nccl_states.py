"""Takes two NCCL ranks through known states, and saves what the flight recorder says in each."""

import json
import os
import sys
import time

import torch
import torch.distributed as dist

rank = int(os.environ["RANK"])
os.environ["NCCL_HOSTID"] = f"host-{rank}"  # Lets the ranks share one GPU.
torch.cuda.set_device(0)
dist.init_process_group("nccl")
host = dist.new_group(backend="gloo")
tensors = [torch.ones(1024, device="cuda") for _ in range(3)]
states = {}


def save(name):
    time.sleep(1)  # The watchdog, which keeps the counters, looks ten times a second.
    dump = torch._C._distributed_c10d._dump_nccl_trace_json
    states[name] = json.loads(dump(includeCollectives=False, onlyActive=False))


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
    pairs = zip((dist.isend, dist.irecv), tensors)
    return dist.batch_isend_irecv([dist.P2POp(op, tensor, 1 - rank) for op, tensor in pairs])


save("nothing submitted")
for submit in (all_reduces, message, batch):
    submit()  # The first of each kind connects, which blocks the host.
    torch.cuda.synchronize()
    save(f"{submit.__name__}, connected")
    with_a_late_peer(submit.__name__, submit)
if rank == 0:
    versions = {"torch": torch.__version__, "nccl": torch.cuda.nccl.version()}
    with open(sys.argv[1], "w") as file:
        json.dump(
            {**versions, "gpu": torch.cuda.get_device_name(), "states": states}, file, indent=1
        )
dist.destroy_process_group()
