"""Healthy: one rank is away for longer than --stall-after. The argument says what for."""

import http.server
import os
import subprocess
import sys
import threading
import time
import urllib.request

import anyframework
from anyframework import CULPRIT, MOMENT, OUT, PAUSE

way = sys.argv[1]
world = anyframework.init()


def for_a_while():
    until = time.monotonic() + PAUSE
    while time.monotonic() < until:
        yield


def checkpoint():
    """To a disk so slow that the writer mostly sleeps."""
    with open(os.path.join(OUT, "weights"), "wb", buffering=0) as file:
        for _ in for_a_while():
            file.write(bytes(20_000))
            time.sleep(0.5)


class Trickle(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        for _ in for_a_while():
            self.wfile.write(bytes(500))
            time.sleep(0.2)


def fetch():
    mirror = http.server.HTTPServer(("127.0.0.1", 0), Trickle)
    threading.Thread(target=mirror.handle_request).start()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"http://127.0.0.1:{mirror.server_port}/corpus").read()


def convert():
    subprocess.run(["timeout", str(PAUSE), "sha256sum", "/dev/zero"])


def score():
    """Like a host thread that feeds a GPU: a little work, and a long wait."""
    for _ in for_a_while():
        sum(range(400_000))
        time.sleep(0.03)


def compile_graph():
    time.sleep(PAUSE)  # Another machine compiles.


def debug():
    breakpoint()  # <- breakpoint


for step in range(MOMENT + 3):
    if way == "sleeping_steps":
        time.sleep(PAUSE)
    elif way == "compile_graph":
        if step == 0 or (step == MOMENT and world.rank == CULPRIT):
            compile_graph()
    elif step == MOMENT and world.rank == CULPRIT:
        globals()[way]()
    world.allreduce("gradients")
    if way == "sleeping_steps" and step == 2:
        break
world.finish()
