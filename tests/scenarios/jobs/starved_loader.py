"""A worker of one rank's loader hangs on its data server, or is killed."""

import multiprocessing
import os
import signal
import socket
import sys

import anyframework
from anyframework import CULPRIT, FRAMEWORK, MOMENT

fate = sys.argv[1]
world = anyframework.init()
server = socket.create_server(("127.0.0.1", 0))


class Samples:
    def __len__(self):
        return MOMENT + 20

    def __getitem__(self, index):
        if index == MOMENT and world.rank == CULPRIT:
            if fate == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            socket.create_connection(server.getsockname()).recv(1)  # <- read
        return index


def fill(batches):
    for index in range(len(Samples())):
        batches.put(Samples()[index])


def load():
    if FRAMEWORK != "mpi4py" and fate != "killed":  # PyTorch's own loader raises on a death.
        from torch.utils.data import DataLoader

        yield from DataLoader(Samples(), num_workers=2)
    forking = multiprocessing.get_context("fork")
    batches = forking.SimpleQueue()
    forking.Process(target=fill, args=(batches,), daemon=True).start()
    while True:
        yield batches.get()


for _ in load():
    world.allreduce("gradients")
