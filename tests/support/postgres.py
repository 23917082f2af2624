"""A real PostgreSQL of the test's own."""

import glob
import os
import secrets
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psycopg

from tests.support.server import free_port
from tests.support.tools import program, wait_for


def _program(name):
    on_debian = sorted(glob.glob(f"/usr/lib/postgresql/*/bin/{name}"))
    return on_debian[-1] if on_debian else program(name)


class Postgres:
    PASSWORD = "hunter2-in-the-url"

    def __enter__(self):
        initdb = _program("initdb")
        # It refuses to run as root, and another user cannot enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="stallwatch-postgres-"))
        self._options = {"cwd": "/", "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        if os.geteuid() == 0:
            shutil.chown(self._folder, "nobody")
            self._options["user"] = "nobody"
        arguments = ["-D", self._folder, "-U", "stallwatch", "-A", "trust", "-E", "UTF8", "-N"]
        subprocess.run([initdb, *arguments], check=True, **self._options)
        self._port = free_port()
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        arguments = ["-D", self._folder, "-h", "127.0.0.1", "-p", str(self._port), "-k", "", "-F"]
        self._process = subprocess.Popen([_program("postgres"), *arguments], **self._options)
        wait_for(self._answers, "PostgreSQL to start")

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait()

    def new_database(self):
        name = f"test_{secrets.token_hex(4)}"
        with psycopg.connect(self._url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._url(name)

    def _url(self, name):
        return f"postgresql://stallwatch:{self.PASSWORD}@127.0.0.1:{self._port}/{name}"

    def _answers(self):
        assert self._process.poll() is None, "PostgreSQL has exited"
        try:
            psycopg.connect(self._url("postgres")).close()
        except psycopg.OperationalError:
            return False
        return True
