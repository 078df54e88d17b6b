"""The Typer app. Its help is plain text, as kubectl's is: importing rich would double the time."""

import importlib
import pkgutil
from collections.abc import Iterable
from typing import Annotated, Any

import typer
from typer.completion import completion_init  # type: ignore[attr-defined]
from typer.core import TyperGroup
from typer.main import get_group

from moorage.cli import commands, index


class _LazyGroup(TyperGroup):
    """Imports a command's module when the command is asked for. Typer's classes differ between versions."""

    def list_commands(self, ctx: Any) -> list[str]:
        return list(index.MODULE_OF)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in self.commands:
            # Any other word may be an alias. If it is a typing mistake, the hint needs them all too.
            modules = [index.MODULE_OF[cmd_name]] if cmd_name in index.MODULE_OF else all_modules()
            self.commands.update(load_commands(modules))
        return self.commands.get(cmd_name)

    def format_help(self, ctx: Any, formatter: Any) -> None:
        formatter.write(index.help_text())


def all_modules() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(commands.__path__)]


def load_commands(modules: Iterable[str]) -> dict[str, Any]:
    """By name, with the hidden ones."""
    app = typer.Typer(rich_markup_mode=None)
    for module in modules:
        importlib.import_module(f"{commands.__name__}.{module}").register(app)
    group = get_group(app)
    _keep_summaries_whole(group)
    return dict(group.commands)


def _keep_summaries_whole(group: Any) -> None:
    """A group's help would cut each to one line."""
    for command in getattr(group, "commands", {}).values():
        command.short_help = " ".join((command.help or "").partition("\n\n")[0].split())
        _keep_summaries_whole(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"moorage {version('moorage')}")
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """`index.help_text` describes it."""


def build_app() -> typer.Typer:
    completion_init()
    return typer.Typer(
        cls=_LazyGroup,
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
