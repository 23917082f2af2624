"""``stallwatch status --watch``, on an emulated terminal and into a pipe."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import termios

import pyte

from tests.support.server import Server, clean_environment, command, free_port
from tests.support.simulation import SimulatedJob
from tests.support.tools import STALLWATCH, wait_for


@contextlib.contextmanager
def watching(server, *options, stdout):
    process = subprocess.Popen(
        [STALLWATCH, "status", "--watch", "--server", server.url, *options],
        env=clean_environment(server.folder, TERM="xterm", LINES="", COLUMNS=""),
        stdout=stdout,
        # A shell ignores SIGINT for what it starts in the background, as it may have the tests.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        yield process
        process.send_signal(signal.SIGINT)
        assert process.wait(120) == 0
    finally:
        process.kill()
        process.wait()


def test_a_terminal_shows_the_worst_jobs_that_fit_and_outlasts_the_server(tmp_path):
    screen = pyte.Screen(120, 8)
    terminal = pyte.ByteStream(screen)
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (screen.lines, screen.columns))

    def await_line(number, text):
        def is_shown():
            while select.select([ours], [], [], 0)[0]:
                terminal.feed(os.read(ours, 65536))
            return text in screen.display[number]

        wait_for(is_shown, lambda: "\n".join([f"{text!r} in line {number} of", *screen.display]))

    worst = SimulatedJob(user="\x1b]0;title\x07")
    with Server(tmp_path, port=free_port()) as server, watching(server, stdout=theirs):
        await_line(0, "No job is being watched")
        with worst.reporting(server):
            for _ in range(9):
                SimulatedJob().send(server)
            worst.block()
            await_line(0, "10 jobs: 1 stalled")
            await_line(0, "0.3 rank-hours wasted")
            await_line(2, "a rank is blocked, rank 2")
            await_line(5, "and 7 more")
            assert screen.title == ""

            server.kill()
            await_line(6, "NOT LIVE since")
            await_line(2, worst.id)
            server.start()
            await_line(6, "Ctrl-C quits")
    os.close(ours)
    os.close(theirs)


def test_a_pipe_gets_a_line_for_each_change(tmp_path):
    job = SimulatedJob()
    with Server(tmp_path) as server, watching(server, "--json", stdout=subprocess.PIPE) as status:
        assert json.loads(status.stdout.readline()) == {"jobs": []}
        job.send(server)
        assert json.loads(status.stdout.readline())["jobs"][0]["id"] == job.id


def test_a_server_that_is_away_from_the_start_is_an_error(tmp_path):
    with Server(tmp_path) as server:
        pass
    done = command(tmp_path, "status", "--watch", "--server", server.url)
    assert done.returncode == 2 and "cannot reach" in done.stderr
