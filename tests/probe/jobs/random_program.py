"""Forks, execs, closes descriptors, starts threads and exits, as its seed says.

Each process does one thing at a time, so the output and the files depend on the seed alone.
"""

import atexit
import os
import random
import sys
import threading

import stallwatch

seed, depth = int(sys.argv[1]), int(sys.argv[2])
chance = random.Random(seed)
files = []


def say(*words):
    os.write(1, f"{depth} {' '.join(map(str, words))}\n".encode())


def open_file():
    name = f"out/{chance.randrange(10**9)}"
    files.append((os.open(name, os.O_WRONLY | os.O_CREAT | os.O_APPEND), name))
    say("opened", files[-1][0])


def write():
    for descriptor, name in files:
        os.write(descriptor, f"{name} {chance.random()}\n".encode())


def close_all():
    os.closerange(3, 256)
    files.clear()


def list_descriptors():
    say("open", sorted(os.listdir("/proc/self/fd")))


def train():
    """From a line that the probe has not seen, so that the record grows."""
    loop = "for batch in stallwatch.track([[1, 2]] * 3): stallwatch.step(len(batch))"
    with stallwatch.phase("checkpoint"):
        exec(compile(loop, f"loop{chance.randrange(10**9)}.py", "exec"))


def fork():
    global depth
    childs_seed = chance.random()
    pid = os.fork()
    if pid == 0:
        depth += 1
        chance.seed(childs_seed)
        play()
        leave()
    say("child", os.waitpid(pid, 0)[1])


def start_thread():
    thread = threading.Thread(target=chance.choice([open_file, close_all, train, write]))
    thread.start()
    thread.join()
    while len(os.listdir("/proc/self/task")) > 1:  # As it ends, it may open a library.
        os.sched_yield()
    say("threads", threading.active_count())


def register_handler():
    atexit.register(say, "handler", chance.random())


def replace_self():
    following = [str(chance.randrange(10**9)), str(depth + 1)]
    os.execv(sys.executable, [sys.executable, sys.argv[0], *following])


def leave():
    status = chance.choice([0, 3, None, "a message"])
    way = chance.choice(["sys.exit", "exit", "raise", "_exit", "error", "signal", "exec"])
    say("leaves by", way, status)
    if way == "exec" and depth < 3:
        replace_self()
    elif way == "_exit":
        os._exit(5)
    elif way == "signal":
        os.kill(os.getpid(), 15)
    elif way == "error":
        sys.exit(1, 2)
    elif way == "raise":
        raise SystemExit(status)
    (exit if way == "exit" else sys.exit)(status)


def play():
    steps = [open_file, open_file, write, write, close_all, list_descriptors, train]
    steps += [start_thread, register_handler] + [fork] * 2 * (depth < 2)
    for _ in range(chance.randrange(4, 12)):
        chance.choice(steps)()
    write()


play()
leave()
