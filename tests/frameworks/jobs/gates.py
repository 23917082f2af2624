"""Holds rank 1 back from each case until the test has seen rank 0 wait for it."""

import os
import time

_cases = []


def case(function):
    _cases.append(function)
    return function


def gate(name):
    while not os.path.exists(os.path.join(os.environ["GATES"], f"gate-{name}")):
        time.sleep(0.02)


def run_cases(rank):
    for function in _cases:
        function(lambda name=function.__name__: rank == 1 and gate(name))
    finished()


def finished():
    os.write(1, b"script finished\n")
