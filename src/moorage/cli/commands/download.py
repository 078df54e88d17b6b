"""`moorage download`."""

from pathlib import Path
from typing import Annotated

import typer

from moorage.cli.output import say
from moorage.errors import InputError


def download(
    cache: Annotated[Path, typer.Argument(help="A folder that exists.")],
    downloads: Annotated[
        list[str], typer.Argument(metavar="JSON...", help="One for each model or resource.")
    ],
) -> None:
    """Fetch models and resources into a cache. The pods of functions and tasks call this."""
    import msgspec

    from moorage.functions.decisions.downloads import Download
    from moorage.functions.download import fetch

    try:
        wanted = [msgspec.json.decode(text, type=Download) for text in downloads]
    except msgspec.DecodeError as error:
        raise InputError(f"a download cannot be read: {error}") from None
    for one in wanted:
        say(f"{one.artifact.name}: {'downloaded' if fetch(cache, one) else 'in the cache'}")


def register(app: typer.Typer) -> None:
    app.command()(download)
