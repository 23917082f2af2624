"""One rank makes no steps for a while, or for good. The arguments say what it does, in turn."""

import contextlib
import http.server
import itertools
import logging
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request

import anyframework
from anyframework import CULPRIT, OUT, PAUSE

import stallwatch

logging.basicConfig(format="%(asctime)s %(message)s", level=logging.INFO)
world = anyframework.init()
near_end, far_end = socket.socketpair()
direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Service(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(int(self.path[1:]))
        self.end_headers()

    def log_message(self, *_):
        pass


service = http.server.HTTPServer(("127.0.0.1", 0), Service)
threading.Thread(target=service.serve_forever, daemon=True).start()


def request(status):
    return direct.open(f"http://127.0.0.1:{service.server_port}/{status}").status


def slowly(seconds=PAUSE):
    for number in range(int(seconds / 0.4)):
        yield number
        time.sleep(0.4)  # <- sleep


def rollout():
    threading.Timer(PAUSE, far_end.send, [b"text"]).start()
    near_end.recv(4)


def hang():
    near_end.recv(4)  # <- hang


def declared():
    with stallwatch.phase("epoch-end upload"):
        time.sleep(PAUSE)


def requests():
    for _ in slowly():
        request(200)


def progress_bar():
    for done in slowly():
        sys.stderr.write(f"\rscoring: {done:3}%|{'#' * done:40}| [00:{done:02}<01:00, 2.50it/s]")


def results_file():
    with open(os.path.join(OUT, "scores.csv"), "a", buffering=1) as scores:
        for done in slowly():
            scores.write(f"{done},0.5\n")


def commands():
    for shard in range(int(PAUSE / 0.9) + 1):
        subprocess.run(["sh", "-c", f"sleep 0.9; : shard {shard}"], check=True)


def heartbeat():
    for beat in slowly(600):
        logging.info("the queue is empty after %.1f s", beat * 0.4)
        print("still waiting for the scorer, round", beat)


def retries():
    for _ in slowly(600):
        with contextlib.suppress(urllib.error.HTTPError):
            request(503)


def reporter():
    def report():
        for number in itertools.count():
            print("memory in use:", number, request(200))
            time.sleep(0.4)

    threading.Thread(target=report, daemon=True).start()
    hang()


def draw_sample(limit):
    value = 1.0
    while value > limit:  # <- loop
        value *= 0.5
    return value


def train_from_checkpoint(plan):
    for step in range(40 + 20 * len(plan)):
        what = plan.get(step) if world.rank == CULPRIT else None
        draw_sample(-1 if what == "spin" else 0.1)
        if what:
            globals()[what]()
        world.allreduce("gradients")
        stallwatch.step()


first = 0 if sys.argv[1] == "rollout" else 40
plan = {first + 20 * turn: what for turn, what in enumerate(sys.argv[1:])}
if os.environ.get("IN_A_THREAD"):
    trainer = threading.Thread(target=train_from_checkpoint, args=(plan,))
    trainer.start()
    while trainer.is_alive():
        print("supervising", time.process_time_ns())
        trainer.join(0.5)
else:
    train_from_checkpoint(plan)
world.finish()
