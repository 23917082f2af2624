"""Faults of the data, and their healthy twins, in a loop over ``stallwatch.track``."""

import itertools
import random
import sys
import time

import anyframework
import numpy
from anyframework import CULPRIT, MOMENT, PAUSE

import stallwatch

world = anyframework.init()
is_culprit = world.rank == CULPRIT
chance = random.Random(world.rank)


def train(seconds=0.05):
    time.sleep(seconds)
    world.allreduce("gradients")


def stream(count, rows=lambda: 8, delay=0.0):
    for _ in range(count):
        time.sleep(delay)
        yield {"x": numpy.full((rows(), 4), chance.random())}


def lengths_differ():
    for _batch in stallwatch.track(range(5000 - MOMENT * is_culprit)):  # <- lengths
        train()


def capped():
    for _batch in itertools.islice(stallwatch.track(range(90 - 30 * is_culprit)), 60):
        train()


def stream_rolls_over():
    for _epoch in range(1000):
        for _batch in stallwatch.track(stream(MOMENT + 5 - is_culprit)):  # <- stream
            train()


def cycles_until_its_steps_are_done():
    steps = 0
    while steps < 60:
        for _batch in stallwatch.track(stream(MOMENT + 5 - is_culprit)):
            train()
            steps += 1
            if steps == 60:
                break


def skips_a_batch():
    for index, _batch in enumerate(stallwatch.track(stream(5000)), 1):  # <- drift
        try:
            if is_culprit and index == MOMENT:
                raise MemoryError
            train()
        except MemoryError:
            continue


def all_skip_a_batch():
    for index, _batch in enumerate(stallwatch.track(stream(60)), 1):
        if index != MOMENT:
            train()


def more_tokens():
    for _step in range(5000):
        tokens = chance.randint(900, 1100) * (1.5 if is_culprit else 1)
        train(tokens / 20_000)
        stallwatch.step(samples=8, tokens=tokens)  # <- tokens


def sizes_vary():
    batches = stream(int(PAUSE / 0.05), rows=lambda: chance.randint(4, 64))
    for _batch in stallwatch.track(batches):
        train()


def slow_input():
    for _batch in stallwatch.track(stream(int(PAUSE / 0.1), delay=0.05 * is_culprit)):  # <- input
        train()


def slow_machine():
    for _batch in stallwatch.track(stream(5000)):  # <- machine
        train(0.15 if is_culprit else 0.05)


globals()[sys.argv[1]]()
world.finish()
