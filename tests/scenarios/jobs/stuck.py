"""One rank idles for good between two steps. The argument says on what."""

import fcntl
import os
import socket
import subprocess
import sys
import threading
import time

import anyframework
from anyframework import CULPRIT, MOMENT, OUT

reason = sys.argv[1]
world = anyframework.init()
server = socket.create_server(("127.0.0.1", 0))
cache = os.open(os.path.join(OUT, "cache.lock"), os.O_CREAT | os.O_RDWR)


def get_stuck():
    if reason == "stdin":
        input("wandb: Enter your choice: ")  # <- stdin
    elif reason == "socket":
        socket.create_connection(server.getsockname()).recv(1)  # <- socket
    elif reason == "child":
        subprocess.Popen(["yes"], stdout=subprocess.PIPE).wait()  # <- child
    elif reason == "file_lock":
        fcntl.flock(os.open(os.path.join(OUT, "cache.lock"), os.O_RDWR), fcntl.LOCK_EX)  # <- flock
    while True:
        if reason == "threads":
            threading.Thread(target=threading.Event().wait, daemon=True).start()
        time.sleep(0.05)  # <- poll


if world.rank == CULPRIT:
    fcntl.flock(cache, fcntl.LOCK_EX)
for step in range(MOMENT + 5):
    if step == MOMENT and world.rank == CULPRIT:
        get_stuck()
    world.allreduce("gradients")
