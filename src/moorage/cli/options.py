"""Options that several commands share, and running a command against a cluster."""

import contextlib
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from moorage.cli import garbage
from moorage.cli.completion import names_of
from moorage.cli.output import Format as Format
from moorage.cli.output import configure_logs
from moorage.errors import InputError, quoted

if TYPE_CHECKING:
    from moorage.kube.client import Client

R = TypeVar("R")


Kubeconfig = Annotated[
    Path | None,
    typer.Option("--kubeconfig", help="Default: $KUBECONFIG, then ~/.kube/config.", show_default=False),
]
Context = Annotated[str | None, typer.Option("--context", help="Default: the kubeconfig's current context.")]
Namespace = Annotated[
    str | None,
    typer.Option(
        "--namespace",
        "-n",
        help="Default: the context's namespace.",
        autocompletion=names_of("namespaces", "v1"),
    ),
]
AllNamespaces = Annotated[bool, typer.Option("--all-namespaces", "-A", help="Look in every namespace.")]
Output = Annotated[Format, typer.Option("--output", "-o", help="How to print the result.")]
Config = Annotated[Path | None, typer.Option("--config", help="A YAML file of settings.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="SECTION.KEY=VALUE", help="One setting; may be repeated.")
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would change, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]


def pairs(given: list[str] | None, flag: str) -> dict[str, str]:
    for text in given or ():
        if "=" not in text:
            raise InputError(f"{flag}: {quoted(text)} is not NAME=VALUE")
    return dict(text.split("=", 1) for text in given or ())


def kind_and_name(text: str, kinds: Mapping[str, Sequence[str]]) -> tuple[str | None, str]:
    """Read `KIND/NAME` as kubectl does: in any letter case, plural or not, and with or without its group.

    `kinds` maps each kind, such as "pod", to its short names. Any other text, `NAMESPACE/NAME` too,
    comes back whole and with no kind.
    """
    prefix, slash, name = text.partition("/")
    word = prefix.lower().partition(".")[0]
    for kind, short_names in kinds.items():
        if slash and word in (kind, f"{kind}s", *short_names):
            if not name:
                raise InputError(f"{quoted(text)} names no {kind}. Write {kind}/NAME.")
            return kind, name
    return None, text


def object_name(
    kind: str, metavar: str = "NAME", *, also: Sequence[str] = (), about: str | None = None
) -> Any:
    """The argument that names one of Moorage's objects, as NAME or KIND/NAME, and that a shell completes."""

    def bare(text: str | None) -> str | None:
        return text and kind_and_name(text, {kind: also})[1]

    return typer.Argument(metavar=metavar, help=about, callback=bare, autocompletion=names_of(f"{kind}s"))


def add_alias(group: typer.Typer, name: str, command: Callable[..., None]) -> None:
    """Another spelling of a command. It works for good, and help and completion leave it out."""
    group.command(name, hidden=True)(command)


def confirm(question: str, *, yes: bool) -> None:
    """Ask before anything that evicts, reboots, spends or kills."""
    if yes:
        return
    if not sys.stdin.isatty():
        raise InputError(f"there is no terminal at which to ask: {question} Add --yes.")
    typer.confirm(question, abort=True, err=True)


def confirm_at_a_terminal(question: str, *, yes: bool) -> None:
    """For a command that was released without asking: a script that runs it must keep working."""
    if sys.stdin.isatty():
        confirm(question, yes=yes)


def with_cluster(
    kubeconfig: Path | None, context: str | None, action: Callable[["Client"], Awaitable[R]]
) -> R:
    import asyncio

    from moorage.kube.client import connect
    from moorage.kube.credentials import Target

    async def connected() -> R:
        async with connect(Target(kubeconfig, context)) as client:
            return await action(client)

    # Otherwise a log line would land in the middle of the output.
    configure_logs(quiet=True)
    return asyncio.run(connected())


def run_until_stopped(work: Coroutine[Any, Any, None]) -> None:
    """Run a long-lived process. Ctrl-C, SIGTERM or a closed terminal cancels it, once, and it cleans up."""
    import asyncio

    import uvloop

    async def supervised() -> None:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    garbage.collect_as_usual()
    uvloop.run(supervised())
