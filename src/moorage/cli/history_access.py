"""How `history` and `usage --by` reach the records."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from moorage.cli.options import with_cluster
from moorage.cli.output import tell

if TYPE_CHECKING:
    from moorage.history.commands.sources import Source
    from moorage.kube.client import Client

R = TypeVar("R")

DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        "--database",
        metavar="URL",
        envvar="MOORAGE_HISTORY_URL",
        help="Read history's database itself. Default: ask the controller.",
    ),
]
_STALE_SECONDS = 120


def with_history(
    database: str | None,
    kubeconfig: Path | None,
    context: str | None,
    action: Callable[["Source", "Client | None"], Awaitable[R]],
) -> R:
    """With a URL, no cluster is contacted, and the action gets no client."""
    import asyncio

    from moorage.history.commands.sources import controller_source, database_source

    if not database:
        return with_cluster(kubeconfig, context, lambda client: action(controller_source(client), client))

    async def directly() -> R:
        return await action(database_source(database), None)

    return asyncio.run(directly())


def warn_if_stale(through: float) -> None:
    from moorage import clock
    from moorage.history.decisions.workloads import date_of

    if 0 < through < clock.now() - _STALE_SECONDS:
        tell(f"warning: nothing has been recorded since {date_of(through):%Y-%m-%d %H:%M:%S} UTC.")
