"""`moorage completion`."""

from enum import StrEnum
from typing import Annotated

import typer
from typer.completion import get_completion_script  # type: ignore[attr-defined]


class Shell(StrEnum):
    BASH = "bash"
    ZSH = "zsh"
    FISH = "fish"


def completion(shell: Annotated[Shell, typer.Argument(metavar="SHELL", help="bash, zsh or fish.")]) -> None:
    """Print the script that completes commands, flags and names in a shell.

    For bash, put this in ~/.bashrc: `source <(moorage completion bash)`
    """
    print(get_completion_script(prog_name="moorage", complete_var="_MOORAGE_COMPLETE", shell=shell))


def register(app: typer.Typer) -> None:
    app.command()(completion)
