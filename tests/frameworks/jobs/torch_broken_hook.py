import sys
import traceback

import torch
import torch.distributed as dist
from gates import finished

dist.init_process_group("gloo")
try:
    dist.group.WORLD.allreduce([torch.ones(1), torch.ones(2)])
except (RuntimeError, ValueError):
    assert "stallwatch/" not in traceback.format_exc()
else:
    raise AssertionError("the error was swallowed")

sys.modules["stallwatch._hooks.torch_distributed.operations"].path_of = None
for _ in range(2):
    total = torch.ones(1)
    dist.all_reduce(total, async_op=True).wait()
    assert total.item() == 1
finished()
