"""The entry point. Exit 0 means done, 1 failed and 2 bad input."""

import atexit
import gc
import io
import os
import sys
from typing import cast

from moorage.cli import garbage, index
from moorage.cli.output import complain, tell
from moorage.errors import MoorageError


def main() -> None:
    # Python's last collections would take half a second, to free memory that is about to go anyway.
    atexit.register(gc.freeze)
    # Manifests and JSON are UTF-8, whatever the locale.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    garbage.collect_rarely()
    try:
        _run()
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (MoorageError, ExceptionGroup) as error:
        cause: Exception = error
        while isinstance(cause, ExceptionGroup):
            cause = cause.exceptions[0]
        if not isinstance(cause, MoorageError):
            raise
        complain(str(cause))
        if str(cause).endswith("at the cluster scope (HTTP 403)"):
            tell(
                "That takes rights in the whole cluster. In one namespace, try: run, queue, explain, history."
            )
        sys.exit(cause.exit_code)


def _run() -> None:
    if sys.argv[1:] in (["-h"], ["--help"]):
        # Importing Typer would take twice as long as all the rest.
        print(index.help_text(), flush=True)
        sys.exit(0)

    from moorage.cli.app import build_app

    build_app()(prog_name="moorage")
