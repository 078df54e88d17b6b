"""A real PostgreSQL from conda-forge, on loopback."""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg

from moorage.sandbox.binaries import conda_programs
from moorage.sandbox.processes import free_port

_NOBODY = 65534


@functools.cache
def programs():
    # The installer runs an event loop of its own, and the caller may be inside one.
    with ThreadPoolExecutor() as thread:
        return thread.submit(conda_programs, "postgresql", ["postgresql"], "PostgreSQL").result()


class Postgres:
    def __init__(self, folder, settings):
        self._folder = folder
        self._settings = settings
        self._port = free_port()
        self._numbers = itertools.count()
        self._server = None
        subprocess.run(
            self._command(
                "initdb", "--username=moorage", "--auth=trust", "--no-sync", "--no-locale", "-EUTF8"
            ),
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def _command(self, program, *arguments):
        # It refuses to run as root. In a user namespace it has another id, and can still read the cache.
        as_another = (
            ["unshare", f"--map-user={_NOBODY}", f"--map-group={_NOBODY}"] if os.getuid() == 0 else []
        )
        return [*as_another, programs() / program, "-D", self._folder / "data", *arguments]

    def url(self, database):
        return f"postgresql://moorage:hunter2@127.0.0.1:{self._port}/{database}"

    def new_database(self):
        """Returns its URL."""
        name = f"history{next(self._numbers)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def start(self):
        settings = [f"port={self._port}", "listen_addresses=127.0.0.1", "unix_socket_directories="]
        flags = (f"--{setting}" for setting in (*settings, *self._settings))
        with (self._folder / "log").open("ab") as log:
            self._server = subprocess.Popen(self._command("postgres", *flags), stdout=log, stderr=log)
        deadline = time.monotonic() + 60
        while True:
            with contextlib.suppress(psycopg.OperationalError), psycopg.connect(self.url("postgres")):
                return
            is_starting = self._server.poll() is None and time.monotonic() < deadline
            assert is_starting, (self._folder / "log").read_text()
            time.sleep(0.05)

    def crash(self):
        """With no checkpoint and no goodbye to its clients."""
        self._server.send_signal(signal.SIGQUIT)
        self._server.wait()


@contextlib.contextmanager
def running_postgres(settings=("fsync=off",)):
    folder = Path(tempfile.mkdtemp(prefix="moorage-postgres-"))
    try:
        server = Postgres(folder, settings)
        server.start()
        try:
            yield server
        finally:
            server.crash()
    finally:
        shutil.rmtree(folder)
