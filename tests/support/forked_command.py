"""Runs the command line in a process of its own, forked from one that has imported Moorage already.

Importing takes most of a command's time, and the cluster tests run hundreds. Tests of a sandbox, of the
packages and of start-up still start it as a user does.
"""

import asyncio
import ctypes
import multiprocessing
import os
import sys
import tempfile
import threading
from pathlib import Path

from moorage.cli.main import main

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.support.preloaded"])


async def run_moorage(*arguments):
    """The exit code, stdout and stderr. It has no stdin."""
    with tempfile.TemporaryDirectory() as folder:
        out, err = Path(folder, "out"), Path(folder, "err")
        network = Path(f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net")
        words = list(map(str, arguments))
        child = _forks.Process(target=_run, args=(words, dict(os.environ), network, out, err))
        await asyncio.to_thread(child.start)
        try:
            while child.is_alive():
                await asyncio.sleep(0.02)
        finally:
            child.kill()
            child.join()
        return child.exitcode, out.read_text(), err.read_text()


def _join(network):
    """A test with real nodes has a network namespace of its own, and the fork server outlives it."""
    if not network.samefile("/proc/self/ns/net"):
        with network.open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def _run(arguments, environment, network, out, err):
    _join(network)
    os.environ.clear()
    os.environ.update(environment)
    for stream, path in ((sys.stdout, out), (sys.stderr, err)):
        with path.open("wb") as file:
            os.dup2(file.fileno(), stream.fileno())
    sys.argv = ["moorage", *arguments]
    main()
