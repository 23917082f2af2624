import horovod.torch as hvd
import torch
from gates import case, run_cases
from horovod.torch import allreduce as imported_allreduce

hvd.init(process_sets="dynamic")
rank = hvd.rank()
sets = []


def training(**options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 1, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return model, hvd.DistributedOptimizer(optimizer, model.named_parameters(), **options)


@case
def unnamed(hold):
    hold()
    assert hvd.allreduce(torch.ones(2), op=hvd.Sum).tolist() == [2, 2]


@case
def named(hold):
    hold()
    imported_allreduce(torch.ones(2), name="loss")


@case
def grouped(hold):
    hold()
    hvd.grouped_allreduce([torch.ones(2), torch.ones(3)], name="pair")


@case
def handles(hold):
    hold()
    first = hvd.allreduce_async(torch.ones(1), name="second" if rank else "first")
    second = hvd.allreduce_async(torch.ones(1), name="first" if rank else "second")
    hvd.synchronize(first)
    hvd.synchronize(second)


@case
def allgather(hold):
    hold()
    assert len(hvd.allgather(torch.ones(rank + 1), name="rows")) == 3


@case
def broadcast(hold):
    hold()
    assert hvd.broadcast_object(rank, root_rank=1, name="choice") == 1


@case
def alltoall(hold):
    hold()
    hvd.alltoall(torch.ones(2), name="tokens")


@case
def reducescatter(hold):
    hold()
    hvd.reducescatter(torch.ones(2), name="shards")


@case
def barrier(hold):
    hold()
    hvd.barrier()


@case
def gradients(hold):
    model, optimizer = training()
    hold()
    model(torch.ones(4)).sum().backward()
    optimizer.step()
    model(torch.ones(4)).sum().backward()
    optimizer.step()


@case
def accumulated(hold):
    model, optimizer = training(backward_passes_per_step=2)
    hold()
    model(torch.ones(4)).sum().backward()
    model(torch.ones(4)).sum().backward()
    optimizer.step()


@case
def add_process_set(hold):
    hold()
    sets.append(hvd.add_process_set([0]))


@case
def join(hold):
    if rank == 1:
        hold()
        for _ in range(3):
            hvd.allreduce(torch.ones(1), name="extra")
    hvd.join()


@case
def after_a_process_set(hold):
    if rank == 0:
        hvd.allreduce(torch.ones(1), name="alone", process_set=sets[0])
    hold()
    hvd.remove_process_set(sets[0])


@case
def refused(hold):
    hold()
    try:
        hvd.allreduce(torch.ones(2 + rank), name="uneven")
    except hvd.HorovodInternalError as error:
        assert "Mismatched" in str(error)
    else:
        raise AssertionError("the error was swallowed")


run_cases(rank)
