"""The entry point. Exit 0 means done, 1 failed and 2 bad input."""

import atexit
import gc
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Annotated, Any, cast

import typer
from typer.core import TyperGroup
from typer.main import get_group

from moorage.cli import commands, garbage
from moorage.cli.output import complain
from moorage.errors import MoorageError

_PANELS = ("Try it", "Run your work", "Look at the fleet", "Run the fleet", "Install and run")
_MODULES = [module.name for module in pkgutil.iter_modules(commands.__path__)]
_MODULE_OF = {
    "up": "sandbox",
    "down": "sandbox",
    "restore": "backup",
    "undrain": "drain",
    "clean-nodes": "agent",
    "run-stage": "run_stage",
}
"""The commands whose module has another name. One that is missing here only starts more slowly."""


class _ByPanel(TyperGroup):
    """Help lists the panels in the order in which a new user needs them."""

    def list_commands(self, ctx: Any) -> list[str]:
        found: dict[str, Any] = dict(self.commands)
        return sorted(
            found, key=lambda name: 0 if found[name].hidden else _PANELS.index(found[name].rich_help_panel)
        )


def _show_version(asked: bool) -> None:
    if asked:
        print(f"moorage {version('moorage')}")
        raise typer.Exit


def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """One control plane for a GPU fleet on Kubernetes."""


def build_app(modules: Sequence[str] = _MODULES) -> typer.Typer:
    app = typer.Typer(
        cls=_ByPanel,
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for module in modules:
        importlib.import_module(f"{commands.__name__}.{module}").register(app)
    return app


def app_for(first_word: str) -> typer.Typer:
    """With just that command's module loaded. Help, and the hint after a typing mistake, need them all."""
    module = _MODULE_OF.get(first_word, first_word)
    if module in _MODULES:
        app = build_app([module])
        if first_word in get_group(app).commands:
            return app
    return build_app()


def main() -> None:
    # Python's last collections would take half a second, to free memory that is about to go anyway.
    atexit.register(gc.freeze)
    # Manifests and JSON are UTF-8, whatever the locale.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8")
    garbage.collect_rarely()
    first_word = sys.argv[1] if len(sys.argv) > 1 else ""
    try:
        app_for(first_word)(prog_name="moorage")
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
        sys.exit(cause.exit_code)
