"""The real nginx and wrk, from conda-forge."""

import functools
from concurrent.futures import ThreadPoolExecutor

from moorage.sandbox.binaries import conda_programs
from moorage.sandbox.processes import ChildProcess

_CONFIG = """daemon off; master_process off; user root; pid {folder}/{name}.pid; error_log stderr; events {{}}
http {{ access_log off; keepalive_requests 10000000; root {folder}; sendfile on; {scratch} {body} }}"""


@functools.cache
def programs():
    # The installer runs an event loop of its own, and the caller may be inside one.
    with ThreadPoolExecutor() as thread:
        return thread.submit(conda_programs, "nginx", ["nginx", "wrk"], "nginx").result()


def nginx(folder, name, body):
    """A process that is not started yet. `body` goes into the `http` block."""
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    scratch = " ".join(f"{kind}_temp_path {folder};" for kind in kinds)
    (folder / name).write_text(_CONFIG.format(folder=folder, name=name, body=body, scratch=scratch))
    command = [programs() / "nginx", "-e", "stderr", "-c", folder / name]
    return ChildProcess(name, command, folder / f"{name}.txt")
