"""A gradient's collective comes from a thread that holds none of the job's lines, as on a GPU."""

import _thread
import time

import torch
import torch.distributed as dist
from gates import finished


def reduce_elsewhere(_):
    values = torch.ones(1)
    _thread.start_new_thread(dist.all_reduce, (values,))
    while values.item() == 1:
        time.sleep(0.01)


dist.init_process_group("gloo")
weight = torch.ones(1, requires_grad=True)
weight.register_hook(reduce_elsewhere)
weight.sum().backward()
dist.barrier()
finished()
