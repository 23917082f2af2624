"""Ranks part at one line, and often hang at another. The argument names the function to run."""

import sys
import threading

import anyframework
from anyframework import CULPRIT, MOMENT

world = anyframework.init()
rank = world.rank


def loss_at(step):
    return 0.0 if rank == CULPRIT and step == MOMENT else 1.0


def pairs_silently():
    """The extra call pairs with the next step's, until it has long left the recent history."""
    for step in range(MOMENT + 100):
        world.allreduce("gradients")
        if step == MOMENT and rank == CULPRIT:  # <- silently
            world.allreduce("gradients")
    world.barrier()


def saves_once_more():
    for step in range(MOMENT + 100):
        world.allreduce("gradients")
        if step in (1, 2) or loss_at(step) < 0.5:  # <- once more
            world.allreduce("gradients")


def stops_early():
    for _epoch in range(3):
        for step in range(MOMENT + 5):
            world.allreduce("gradients")
            if step >= 1000:
                break
            if loss_at(step) < 0.5:  # <- stop
                return


def skips_a_batch():
    for step in range(MOMENT + 50):
        if loss_at(step) < 0.5:  # <- skip
            continue
        world.allreduce("gradients")


def catches_an_error():
    for step in range(MOMENT + 5):
        try:
            print(1 / loss_at(step))
            world.allreduce("gradients")
        except ZeroDivisionError:  # <- except
            continue


def save(password):
    if rank != CULPRIT or password == "hunter2hunter2":  # <- return
        return
    world.barrier()


def returns_early():
    for step in range(MOMENT + 5):
        world.allreduce("gradients")
        if step % 100 == MOMENT:
            save(password="correct-horse")


def guard_with_another_size():
    for step in range(MOMENT + 5):
        world.allreduce("gradients")
        if rank == CULPRIT and step == MOMENT:  # <- size
            world.allreduce("gradients", length=50_000)


def guard_after_a_line_for_each():
    for step in range(MOMENT + 5):
        if rank == 0:
            world.broadcast("seed")
        else:
            world.broadcast("seed")
        if loss_at(step) < 0.5:  # <- best
            world.barrier()


def trains_in_a_thread():
    thread = threading.Thread(target=guard_after_a_line_for_each)
    thread.start()
    thread.join()


def goes_through_other_cases():
    for _ in range(20):
        world.barrier()
    for _case in range(2 if rank == CULPRIT else 3):
        world.allreduce("sum")


globals()[sys.argv[1]]()
world.barrier()
world.finish()
