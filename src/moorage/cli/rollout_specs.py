"""`moorage rollout create`, `set`, `undo` and `delete`. Each shows its effect, asks, and then writes."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.options import (
    Config,
    Context,
    DryRun,
    Kubeconfig,
    Overrides,
    Yes,
    confirm,
    object_name,
    pairs,
    with_cluster,
)
from moorage.cli.output import print_table, say
from moorage.errors import MoorageError, quoted

if TYPE_CHECKING:
    from moorage.api.v1alpha1.rollouts import NodeRollout
    from moorage.kube.client import Client
    from moorage.maintenance.commands.preview import Preview
    from moorage.maintenance.state import MaintenanceState
    from moorage.runtime.settings import Settings

Name = Annotated[str, object_name("noderollout", "ROLLOUT", also=["rollout"])]
MAY_REBOOT = "Nodes may be drained and rebooted. Go on?"


async def find_rollout(client: "Client", name: str) -> "NodeRollout":
    from moorage.api.v1alpha1.rollouts import ROLLOUTS

    found = await client.list(ROLLOUTS)
    rollout = next((rollout for rollout in found if rollout.key == name), None)
    if rollout is None:
        known = ", ".join(rollout.key for rollout in found[:10]) or "none"
        raise MoorageError(f"there is no rollout {quoted(name)}. Rollouts: {known}.")
    return rollout


async def maintenance_state(client: "Client", settings: "Settings") -> "MaintenanceState":
    from moorage.controller.components import snapshot
    from moorage.maintenance.component import MaintenanceComponent

    _, components = await snapshot(client, settings)
    return next(component.state for component in components if isinstance(component, MaintenanceComponent))


def print_preview(preview: "Preview") -> None:
    rows = [
        (
            b.compartment,
            b.batch,
            n.name,
            ", ".join(n.work),
            "yes" if n.drains else "no",
            *(", ".join(names) or "-" for names in (n.evicts, n.protected, n.commitments)),
        )
        for b in preview.batches
        for n in b.nodes
    ]
    if rows:
        print_table(
            (
                "COMPARTMENT",
                "BATCH",
                "NODE",
                "FIRST STAGES",
                "DRAIN",
                "EVICTS",
                "WAITS FOR",
                "MOVES SLOTS OF",
            ),
            rows,
        )
    say(f"Nodes to work on: {len(rows)}. Complete: {preview.complete}. Blocked: {len(preview.blocked)}.")
    for line in (*(f"{node}: {why}" for node, why in preview.blocked.items()), *preview.notes):
        say(line)


def create(
    file: Annotated[Path, typer.Option("--filename", "-f", help="A NodeRollout, and perhaps its policy.")],
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Show a new rollout's plan, and start it."""
    from moorage.documents import read_documents
    from moorage.maintenance.commands import specs
    from moorage.maintenance.commands.preview import preview, written_rollout
    from moorage.runtime.settings import Settings

    documents = list(read_documents(file))
    settings = Settings(config, overrides or ())

    async def plan(client: "Client") -> str:
        state = await maintenance_state(client, settings)
        rollout = written_rollout(state, documents)
        await specs.create(client, documents, dry_run=True)
        print_preview(preview(state, rollout))
        return rollout.key

    name = with_cluster(kubeconfig, context, plan)
    if not dry_run:
        confirm(MAY_REBOOT, yes=yes)
        with_cluster(kubeconfig, context, lambda client: specs.create(client, documents, dry_run=False))
        say(f"Follow it with: moorage rollout status {name} --watch")


def set_versions(
    name: Name,
    versions: Annotated[list[str], typer.Argument(metavar="PACKAGE=VERSION...")],
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Show the plan for other versions of its packages, and roll them out."""
    from moorage.maintenance.commands import specs
    from moorage.maintenance.commands.preview import preview
    from moorage.runtime.settings import Settings

    wanted = pairs(versions, "PACKAGE=VERSION")
    settings = Settings(config, overrides or ())

    async def plan(client: "Client") -> "NodeRollout":
        stored = await find_rollout(client, name)
        edited = await specs.set_versions(client, stored, wanted, dry_run=True)
        print_preview(preview(await maintenance_state(client, settings), edited))
        return stored

    async def write(client: "Client") -> None:
        await specs.set_versions(client, await _still_as(client, shown), wanted, dry_run=False)

    shown = with_cluster(kubeconfig, context, plan)
    if not dry_run:
        confirm(MAY_REBOOT, yes=yes)
        with_cluster(kubeconfig, context, write)
        say(f"Follow it with: moorage rollout status {name} --watch")


async def _still_as(client: "Client", shown: "NodeRollout") -> "NodeRollout":
    """Its status may have moved on since it was shown, which is no reason to give up."""
    latest = await find_rollout(client, shown.key)
    if (latest.metadata.uid, latest.metadata.generation) != (shown.metadata.uid, shown.metadata.generation):
        raise MoorageError(f"rollout {shown.key} was edited meanwhile. Nothing was changed.")
    return latest


def undo(
    name: Name,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Go back to the packages with which it was last complete, on the nodes that have changed since."""
    from moorage.api.v1alpha1.rollouts import ROLLOUTS
    from moorage.maintenance.commands.preview import preview
    from moorage.maintenance.commands.undo import undone
    from moorage.runtime.settings import Settings

    settings = Settings(config, overrides or ())

    async def act(client: "Client") -> None:
        stored = await find_rollout(client, name)
        earlier = await undone(client, stored)
        listed = ", ".join(
            f"{package} uninstalled" if spec.uninstall.apply else f"{package}:{spec.version}"
            for package, spec in earlier.spec.packages.items()
        )
        say(f"Back to: {listed or 'no packages'}")
        print_preview(preview(await maintenance_state(client, settings), earlier))
        if dry_run:
            return
        confirm(MAY_REBOOT, yes=yes)
        await client.replace(ROLLOUTS, await undone(client, await _still_as(client, stored)))
        say(f"Follow it with: moorage rollout status {name} --watch")

    with_cluster(kubeconfig, context, act)


def delete(
    name: Name,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Delete a rollout. Its packages with uninstall.enabled are uninstalled, and the others stay."""
    from moorage.api.v1alpha1.rollouts import ROLLOUTS

    shown = with_cluster(kubeconfig, context, lambda client: find_rollout(client, name))
    uninstalled = [package for package, spec in shown.spec.packages.items() if spec.uninstall.enabled]
    say(f"Packages to uninstall: {', '.join(uninstalled) or 'none'}.")

    async def write(client: "Client") -> None:
        await client.delete(ROLLOUTS, await _still_as(client, shown))

    if not dry_run:
        confirm(MAY_REBOOT if uninstalled else f"Delete rollout {name}?", yes=yes)
        with_cluster(kubeconfig, context, write)
    say(f"Rollout {name} {'would be' if dry_run else 'is being'} deleted.")
