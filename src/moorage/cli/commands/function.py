"""`moorage function`."""

import re
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.function_deployment import deploy, print_version, set_bounds
from moorage.cli.function_history import delete, rollback
from moorage.cli.function_keys import checked_name, keys
from moorage.cli.function_status import status
from moorage.cli.function_stops import (
    Context,
    FunctionName,
    Home,
    Json,
    Timeout,
    VersionName,
    chosen_format,
    drain_or_undrain,
    kill,
    kill_all,
    undeploy,
)
from moorage.cli.options import AllNamespaces, Format, Kubeconfig, Namespace, Output, pairs, with_cluster
from moorage.cli.output import print_columns, print_data, print_table, say, tell
from moorage.errors import InputError, quoted

if TYPE_CHECKING:
    from moorage.functions.commands.listing import FunctionListing
    from moorage.functions.commands.lookup import Found
    from moorage.kube.client import Client

_PHASES = ("ACTIVE", "DEPLOYING", "DRAINING", "FAILED", "IDLE", "INACTIVE")
_WIDE = ("STATUS", "FUNCTION ID", "VERSION ID")
_UUID = "[-0-9a-f]{36}"
Pairs = Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="May be repeated.")]


def print_functions(rows: list["FunctionListing"], output: Format) -> None:
    headers = ("NAMESPACE", "NAME", "VERSION", "PHASE", "INSTANCES", "TRAFFIC", *_WIDE)
    print_columns(output, headers, map(_cells, rows), wide=_WIDE)


def _cells(row: "FunctionListing") -> tuple[object, ...]:
    return (
        row.namespace,
        # Instances whose version is gone have no name, and can be killed only by their id.
        row.name or row.function_id or "-",
        row.version_name or "-",
        "KILLED" if row.status == "KILLED" and row.phase == "INACTIVE" else row.phase,
        row.instance_count,
        "-" if row.traffic_percent is None else f"{row.traffic_percent:g}%",
        row.status or row.request_status or "-",
        row.function_id or "-",
        row.function_version_id or "-",
    )


async def _found(client: "Client", namespace: str, function: str, version: str) -> "Found":
    from moorage.functions.commands.lookup import find

    found = await find(client, namespace, function, version, reading=True)
    found.require_scheduled(function)
    return found


async def _rows(client: "Client", found: "Found") -> list["FunctionListing"]:
    from moorage.functions.commands.listing import rows
    from moorage.functions.commands.lookup import traffic_percents
    from moorage.functions.mode import seen_draining

    return rows(found, draining=await seen_draining(client), traffic=await traffic_percents(client, found))


def create(
    name: str,
    image: Annotated[str | None, typer.Option(help="A container that serves HTTP.")] = None,
    port: int = 8000,
    path: Annotated[str, typer.Option(help="Where the polling form sends calls.")] = "/",
    health_path: Annotated[str | None, typer.Option(help="Default: ready once the port accepts.")] = None,
    arg: Annotated[
        list[str] | None, typer.Option(help="An argument of the container. May be repeated.")
    ] = None,
    env: Pairs = None,
    limit: Pairs = None,
    secret: Annotated[str | None, typer.Option(help="A Secret to mount at /var/secrets.")] = None,
    chart: Annotated[
        str | None, typer.Option(metavar="URL", help="A Helm chart, in place of an image.")
    ] = None,
    service: Annotated[str, typer.Option(help="The chart's Service that takes the calls.")] = "",
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    json: Json = False,
) -> None:
    """Make a function, or a new version of one. Nothing runs until it is deployed."""
    from moorage.api.v1alpha1.functions import Chart, Health, Inference, Template, Variable
    from moorage.functions.commands.operations import create_version, left_behind, writing_versions

    if bool(image) == bool(chart) or bool(chart) != bool(service):
        raise InputError("give --image, or --chart with --service")
    template = Template(
        image=image,
        args=tuple(arg or ()),
        env=tuple(Variable(*pair) for pair in pairs(env, "--env").items()),
        resources=dict(pairs(limit, "--limit")),
        secret_name=secret,
        inference=Inference(port, path),
        health=Health(health_path) if health_path else None,
        chart=Chart(chart, service) if chart else None,
    )
    checked_name(name)

    async def run(client: "Client") -> None:
        with writing_versions():
            made = await create_version(client, namespace or client.namespace, name, template)
        print_version(made, chosen_format(output, json))
        if dropped := await left_behind(client, made):
            tell(f"warning: a version has only its own flags. The last one also set {', '.join(dropped)}.")
        tell(f"To run it: moorage function deploy {made.metadata.namespace}/{name} {made.metadata.name}")

    with_cluster(kubeconfig, context, run)


def invoke(
    function: FunctionName,
    gateway: Annotated[str, typer.Option(envvar="MOORAGE_GATEWAY", metavar="URL", help="The gateway.")],
    key: Annotated[
        str, typer.Option(envvar="MOORAGE_API_KEY", help="An API key, or an administrator's token.")
    ],
    version: VersionName = "",
    data: Annotated[str, typer.Option("--data", "-d", help="The body, or - for stdin.")] = "{}",
    stream: Annotated[bool, typer.Option("--stream", help="Print the reply as it comes.")] = False,
    timeout: Timeout = "1h",
    namespace: Home = "",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Call a function and print its reply. With ids in place of names it needs no kubeconfig."""
    import asyncio

    from moorage.api.durations import seconds
    from moorage.functions.commands import operations

    if not re.match("https?://", gateway, re.IGNORECASE):
        raise InputError(f"the gateway {quoted(gateway)} is not a URL: begin it with http:// or https://")
    if not re.fullmatch(_UUID, function) or not re.fullmatch(f"({_UUID})?", version):
        found = with_cluster(kubeconfig, context, lambda client: _found(client, namespace, function, version))
        for one in found.versions[:1]:
            function, version = one.spec.function_id, version and one.id
    body = sys.stdin.buffer.read() if data == "-" else data.encode(errors="surrogateescape")

    async def call() -> None:
        async for chunk in operations.invoke(
            gateway, key, function, version, body, stream=stream, seconds=seconds(timeout)
        ):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()

    asyncio.run(call())


def list_functions(
    phase: Annotated[str, typer.Option(help=f"One of {', '.join(_PHASES)}.")] = "",
    namespace: Annotated[
        str,
        typer.Option("--namespace", "-n", help="Default: all if you may list them, or else the context's."),
    ] = "",
    all_namespaces: AllNamespaces = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    json: Json = False,
) -> None:
    """List versions, with their instances. Their ids are in -o wide."""
    from moorage.functions.commands.lookup import everything, visible

    async def look(client: "Client") -> list["FunctionListing"]:
        if all_namespaces:
            return await _rows(client, await everything(client))
        return await _rows(client, await visible(client, namespace))

    if phase and phase.upper() not in _PHASES:
        raise InputError(f"there is no phase {quoted(phase)}. Use one of: {', '.join(_PHASES)}.")
    found = with_cluster(kubeconfig, context, look)
    found = [row for row in found if phase.upper() in ("", row.phase)]
    output = chosen_format(output, json)
    if output.is_data:
        print_data(output, found)
    else:
        print_functions(found, output)
        say(f"Total: {len(found)}")


def get(
    function: FunctionName,
    version: VersionName = "",
    namespace: Home = "",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    json: Json = False,
) -> None:
    """Show a deployed function's instances and errors."""

    async def look(client: "Client") -> list["FunctionListing"]:
        return await _rows(client, await _found(client, namespace, function, version))

    found = with_cluster(kubeconfig, context, look)
    output = chosen_format(output, json)
    if output.is_data:
        print_data(output, found)
        return
    print_functions(found, output)
    if instances := [list(one.values()) for row in found for one in row.instances]:
        say()
        print_table(("INSTANCE", "TYPE", "STATUS", "REPORTED"), instances)
    for error in (error for row in found for error in row.errors):
        say(f"Error: {error}")


def logs(
    function: FunctionName,
    version: VersionName = "",
    tail: Annotated[int, typer.Option(min=0, max=100_000, help="Lines from each container.")] = 200,
    namespace: Home = "",
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Print what a function's instances have logged."""
    from moorage.functions.commands import operations

    async def run(client: "Client") -> None:
        found = await _found(client, namespace, function, version)
        if not found.records:
            tell("The function has no instance now.")
        async for pod, line in operations.logs(client, found, tail):
            say(f"[{pod}] {line}")

    with_cluster(kubeconfig, context, run)


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Deploy, call and stop GPU functions.")
    for name, command in (
        ("create", create),
        ("deploy", deploy),
        ("set", set_bounds),
        ("undeploy", undeploy),
        ("rollback", rollback),
        ("delete", delete),
        ("invoke", invoke),
        ("list", list_functions),
        ("get", get),
        ("logs", logs),
        ("status", status),
        ("kill", kill),
        ("kill-all", kill_all),
    ):
        group.command(name)(command)
    group.command("drain", help="Refuse new calls, finish the accepted ones, and go to zero.")(
        drain_or_undrain
    )
    group.command("undrain", help="Serve again after a drain.")(drain_or_undrain)
    group.add_typer(keys, name="key")
    app.add_typer(group, name="function")
