"""What happens only where work is queued on a device. The arguments name the function to run and
the place at which the host waits for its GPU: ``item``, ``copy`` or ``nowhere``.
"""

import sys
import time
from datetime import timedelta

import anyframework
import torch
import torch.distributed as dist
from anyframework import CULPRIT, MOMENT, PAUSE
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import stallwatch

CYCLES_PER_S = 2e9
function, waits_at = sys.argv[1:3]
world = anyframework.init()
rank, left, right = world.rank, (world.rank - 1) % world.size, (world.rank + 1) % world.size
layers = nn.Linear(8, 600), nn.Linear(600, 600), nn.Linear(600, 600), nn.Linear(600, 4)
model = DistributedDataParallel(nn.Sequential(*layers), bucket_cap_mb=1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.0)


def shard(count, delay=0.0):
    for _ in range(count):
        time.sleep(delay)
        yield torch.randn(2, 8, device="cpu")


def train_step(batch):
    if waits_at == "copy":
        batch = batch.cuda()  # <- copy
    else:
        batch = batch.to(torch.get_default_device(), non_blocking=True)
    loss = model(batch).square().mean()
    loss.backward()  # <- backward
    optimizer.step()
    if waits_at == "item":
        loss.item()  # <- item


def train(at_the_moment=tuple, count=MOMENT + 30):
    for step, batch in enumerate(shard(count)):
        if step == MOMENT and rank == CULPRIT:  # <- moment
            at_the_moment()
        train_step(batch)


def compute(seconds):
    torch.cuda._sleep(int(seconds * CYCLES_PER_S))


def sum_a_metric():
    dist.all_reduce(torch.ones(3))  # <- metric


def short_shard():
    train(count=MOMENT + 30 - (rank == CULPRIT))
    sum_a_metric()


def extra_all_reduce():
    train(sum_a_metric)


def other_size():
    for step, batch in enumerate(shard(MOMENT + 30)):
        train_step(batch)
        length = 50_000 if (step, rank) == (MOMENT, CULPRIT) else step + 1
        dist.all_reduce(torch.ones(length))  # <- size


def kernel_hangs():
    train(lambda: compute(3600))


def kernel_hangs_before_a_sync():
    def validate():
        compute(3600)
        torch.cuda.synchronize()  # <- synchronize

    train(validate)


def link_dies():
    train(anyframework.cut_link)


def long_queue():
    train(lambda: compute(PAUSE))


def queue_drains_slowly():
    for _ in range(int(PAUSE)):
        compute(1)
        sum_a_metric()
    torch.cuda.synchronize()


def sleeps():
    train(lambda: time.sleep(3600))  # <- sleep


def shortens_its_timeout():
    train(count=2)
    c10d = dist.distributed_c10d
    getattr(c10d, "set_timeout", c10d._set_pg_timeout)(timedelta(seconds=12))
    sleeps()


def raises_before_finally():
    try:
        train(lambda: {}["label"])  # <- error
    finally:
        dist.destroy_process_group()


def two_groups():
    groups = [dist.new_group(), dist.new_group()]
    for group in groups:
        dist.all_reduce(torch.ones(1), group=group)
    return groups[::-1] if rank == CULPRIT else groups


def groups_in_opposite_orders():
    for group in two_groups():
        total = torch.ones(1)
        dist.all_reduce(total, group=group)  # <- order
        if waits_at == "item":
            total.item()
        elif waits_at == "copy":
            torch.ones(1, device="cpu").cuda()


def handles_in_opposite_orders():
    """Each rank reads a result of its own while it holds a handle that the other has not met."""
    first, second = two_groups()
    handles = [dist.all_reduce(torch.ones(1), group=first, async_op=True)]
    compute(PAUSE)
    torch.ones(1).item()
    handles.append(dist.all_reduce(torch.ones(1), group=second, async_op=True))
    for handle in handles:
        handle.wait()


def pass_round(sends=True):
    operations = [dist.P2POp(dist.isend, torch.ones(4), right)] * sends
    operations.append(dist.P2POp(dist.irecv, torch.ones(4), left))
    for handle in dist.batch_isend_irecv(operations):  # <- batch
        handle.wait()


def batch_lacks_a_send():
    for step in range(MOMENT + 1):
        pass_round(sends=(step, rank) != (MOMENT, CULPRIT))
        torch.ones(1).item()


def batches_between_collectives():
    for step in range(MOMENT + 5):
        pass_round()
        compute(PAUSE if (step, rank) == (MOMENT, CULPRIT) else 0)
        sum_a_metric()


def replays(count, eager=0):
    total, graph = torch.ones(3), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with anyframework.capturing(graph):
        dist.all_reduce(total)
    for _ in range(eager):
        dist.all_reduce(total)
    for _ in range(count - eager):
        graph.replay()  # <- replay
        total.tolist()


def fewer_replays():
    replays(MOMENT + 5 - (rank == CULPRIT))


def graph_and_a_long_queue():
    """The culprit makes its first ones without the graph, which must pair all the same."""
    replays(MOMENT, eager=2 * (rank == CULPRIT))
    long_queue()


def slow_input():
    batches = shard(5000, delay=0.15 * (rank == CULPRIT))
    for batch in stallwatch.track(batches):  # <- input
        compute(0.05)
        train_step(batch)


def only_one_rank_logs():
    for batch in stallwatch.track(shard(int(PAUSE / 0.1))):
        compute(0.1)
        train_step(batch)
        if rank == 0:
            torch.ones(1).item()


globals()[function]()
torch.cuda.synchronize()
dist.destroy_process_group()
