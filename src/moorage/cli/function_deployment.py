"""`moorage function deploy` and `set`."""

from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.function_stops import Context, FunctionName, Home, Json, Timeout, VersionName, chosen_format
from moorage.cli.options import DryRun, Format, Kubeconfig, Output, with_cluster
from moorage.cli.output import print_data, say, tell
from moorage.errors import InputError

if TYPE_CHECKING:
    from moorage.api.v1alpha1.functions import FunctionVersion
    from moorage.kube.client import Client

Least = Annotated[int | None, typer.Option("--min", min=0, max=1000, help="Instances.")]
Most = Annotated[int | None, typer.Option("--max", min=1, max=1000, help="Instances.")]
Concurrency = Annotated[int | None, typer.Option(min=1, max=16384, help="Calls on each instance.")]
IdleTimeout = Annotated[str | None, typer.Option(metavar="DURATION", help="Before it goes to zero.")]


def print_version(version: "FunctionVersion", output: Format) -> None:
    meta, function_id = version.metadata, version.spec.function_id
    if output.is_data:
        print_data(
            output,
            {
                "functionId": function_id,
                "functionVersionId": version.id,
                "name": meta.name,
                "status": version.phase,
            },
        )
    else:
        say(f"{version.key} function={function_id} version={version.id} [{version.phase}]")


def _changes(**given: int | str | None) -> dict[str, int | str]:
    from moorage.api.durations import seconds

    changes = {name: value for name, value in given.items() if value is not None}
    try:
        seconds(str(changes.get("idle_timeout", 0)))
    except InputError as error:
        raise InputError(f"--idle-timeout: {error}") from None
    return changes


def deploy(
    function: FunctionName,
    version: VersionName = "",
    least: Least = None,
    most: Most = None,
    concurrency: Concurrency = None,
    idle_timeout: IdleTimeout = None,
    gpu: Annotated[str | None, typer.Option(help="The model of card.")] = None,
    timeout: Timeout = "10m",
    dry_run: DryRun = False,
    namespace: Home = "",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    json: Json = False,
) -> None:
    """Deploy a version (default: the newest, and those with a weight), change its bounds, or lift a kill."""
    import asyncio

    from moorage.api.durations import seconds
    from moorage.functions.commands import operations
    from moorage.functions.mode import seen_draining

    changes = _changes(min=least, max=most, concurrency=concurrency, idle_timeout=idle_timeout, gpu=gpu)
    wait = seconds(timeout)

    async def run(client: "Client") -> "list[FunctionVersion]":
        deployed, notes = await operations.deploy(
            client, namespace, function, version, changes, dry_run=dry_run
        )
        if draining := await seen_draining(client):
            notes.append(
                "Functions are drained: nothing starts or takes calls until moorage function undrain."
            )
        for note in notes:
            tell(f"warning: {note}")
        if dry_run or draining or not wait:
            return deployed
        return await asyncio.gather(*(operations.wait_until_active(client, one, wait) for one in deployed))

    *others, newest = with_cluster(kubeconfig, context, run)
    for other in others:
        verb = "would be" if dry_run else "was"
        tell(f"{other.key} has a weight in the Function's traffic, so it {verb} deployed too.")
    output = chosen_format(output, json)
    if dry_run and not output.is_data:
        say(f"{newest.key} [would be deployed]")
    else:
        print_version(newest, output)


def set_bounds(
    function: FunctionName,
    version: VersionName = "",
    least: Least = None,
    most: Most = None,
    concurrency: Concurrency = None,
    idle_timeout: IdleTimeout = None,
    dry_run: DryRun = False,
    namespace: Home = "",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Change the bounds of a deployed version (default: all). It deploys nothing, and lifts no kill."""
    from moorage.functions.commands import operations

    changes = _changes(min=least, max=most, concurrency=concurrency, idle_timeout=idle_timeout)
    if not changes:
        raise InputError("give at least one thing to change. See: moorage function set --help")
    versions, notes = with_cluster(
        kubeconfig,
        context,
        lambda client: operations.set_bounds(client, namespace, function, version, changes, dry_run=dry_run),
    )
    for one in versions:
        say(f"{one.key} [{'would change' if dry_run else 'changed'}]")
    for note in notes:
        tell(f"warning: {note}")
