"""`moorage drain` and `moorage undrain`."""

from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.completion import names_of
from moorage.cli.options import (
    Config,
    Context,
    DryRun,
    Format,
    Kubeconfig,
    Output,
    Overrides,
    Yes,
    confirm,
    with_cluster,
)
from moorage.cli.output import print_result, say, tell
from moorage.errors import MoorageError

if TYPE_CHECKING:
    from moorage.kube.client import Client
    from moorage.maintenance.commands.drains import DrainPlan

NodeName = Annotated[str, typer.Argument(metavar="NODE", autocompletion=names_of("nodes", "v1"))]
Timeout = Annotated[str, typer.Option(help="How long to wait for it. It goes on after that.")]


def drain(
    name: NodeName,
    force: Annotated[bool, typer.Option("--force", help="Even if it leaves a commitment short.")] = False,
    timeout: Timeout = "2h",
    dry_run: DryRun = False,
    yes: Yes = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Take a node out of service: move its slots, replace its function instances, and evict its pods."""
    from moorage.api import durations
    from moorage.api.v1alpha1.drains import DrainRequest
    from moorage.controller.components import snapshot
    from moorage.disruption.closing import describe_shortage
    from moorage.maintenance.commands.drains import follow, machine_named, plan_drain, request_drain
    from moorage.runtime.settings import Settings

    seconds = durations.seconds(timeout)
    settings = Settings(config, overrides or ())

    async def act(client: "Client") -> None:
        node = await machine_named(client, name.removeprefix("node/"))
        runtime, _ = await snapshot(client, settings)
        plan = plan_drain(runtime, node.key)
        print_result(output, plan, _print_plan)
        if plan.leaves_short and not force:
            shortage = describe_shortage(plan.leaves_short)
            raise MoorageError(f"node {node.key}: {shortage}. Make room for them, or add --force.")
        if dry_run:
            return
        confirm(f"Drain {node.key}?", yes=yes)
        await request_drain(client, node, DrainRequest.FORCE if force else DrainRequest.PLAIN)
        await follow(client, node.key, seconds, tell, drains=True)
        tell(f"Node {node.key} is drained. To put it back: moorage undrain {node.key}")

    with_cluster(kubeconfig, context, act)


def _print_plan(plan: "DrainPlan") -> None:
    lines = {
        "Moves the slots of": plan.moves_slots_of,
        "Leaves short": [f"{name} by {units}" for name, units in plan.leaves_short.items()],
        "Replaces first": plan.replaces,
        "Evicts": [
            f"{pod} (nothing will make it again)" if pod in plan.unowned else pod for pod in plan.evicts
        ],
        "Stops these gangs, whose other members are evicted too if no room is found": plan.breaks_gangs,
    }
    for heading, names in lines.items():
        if names:
            say(f"{heading}: {', '.join(names)}")
    if not any(lines.values()):
        say(f"Nothing has to leave {plan.node}.")


def undrain(
    name: NodeName,
    timeout: Timeout = "1m",
    dry_run: DryRun = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Put a drained node back in service. A cordon that was there before the drain stays."""
    from moorage.api import durations
    from moorage.api.v1alpha1.drains import DRAIN_REQUEST
    from moorage.maintenance.commands.drains import follow, machine_named, request_drain

    seconds = durations.seconds(timeout)

    async def act(client: "Client") -> str:
        node = await machine_named(client, name.removeprefix("node/"))
        if DRAIN_REQUEST not in node.metadata.annotations:
            return f"Node {node.key} was not drained by `moorage drain`."
        if dry_run:
            return f"Node {node.key} would be undrained."
        await request_drain(client, node, None)
        node = await follow(client, node.key, seconds, tell, drains=False)
        remark = " Somebody else's cordon remains." if node.spec.unschedulable else ""
        return f"Node {node.key} is undrained.{remark}"

    say(with_cluster(kubeconfig, context, act))


def register(app: typer.Typer) -> None:
    for command in (drain, undrain):
        app.command()(command)
