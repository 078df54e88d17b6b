"""`moorage status`, `explain` and `audit`. They read the API server, and need no controller."""

from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.options import (
    Config,
    Context,
    Format,
    Kubeconfig,
    Namespace,
    Output,
    Overrides,
    with_cluster,
)
from moorage.cli.output import print_json, print_table, say

if TYPE_CHECKING:
    from moorage.controller.explain import Explanation
    from moorage.controller.status import CardStatus, FleetStatus
    from moorage.kube.client import Client
    from moorage.runtime.component import Finding


def status(
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Show who holds each card, and which pods wait."""
    from moorage.controller.components import snapshot
    from moorage.controller.status import fleet_status
    from moorage.runtime.settings import Settings

    settings = Settings(config, overrides or ())
    runtime, _ = with_cluster(kubeconfig, context, lambda client: snapshot(client, settings))
    (print_json if output is Format.JSON else print_status)(fleet_status(runtime))


def print_status(fleet: "FleetStatus") -> None:
    cards = [(node, card) for node in fleet.nodes for card in node.cards]
    if cards:
        print_table(
            ("NODE", "CARD", "MODEL", "MEMORY MiB", "CORES", "HELD BY"),
            (
                (node.name, card.index, card.model, _memory(card), f"{card.used_cores}%", _holders(card))
                for node, card in cards
            ),
        )
        say()
    idle = sum(node.is_free(card) for node, card in cards)
    say(f"Nodes: {len(fleet.nodes)}. Cards: {len(cards)}, {idle} free. Pods waiting: {len(fleet.waiting)}.")
    for node in fleet.nodes:
        if node.problem:
            say(f"Node {node.name} takes no new GPU pods: {node.problem}")
    if fleet.waiting:
        say()
        print_table(("WAITING", "REASON", "MESSAGE"), ((p.name, p.reason, p.message) for p in fleet.waiting))


def _memory(card: "CardStatus") -> str:
    # A node with the stock plugin need not publish the size of its cards.
    return f"{card.used_memory_mib}/{card.memory_mib}" if card.memory_mib > 1 else "?"


def _holders(card: "CardStatus") -> str:
    flags = [flag for flag, on in (("(unhealthy)", not card.healthy), ("(cordoned)", card.cordoned)) if on]
    names = [
        (holder.name if holder.kind == "Pod" else f"{holder.kind} {holder.name}")
        + (f" ({holder.memory_mib})" if holder.memory_mib < card.memory_mib else "")
        for holder in card.holders
    ]
    return ", ".join(flags + names) or "-"


def explain(
    pod: Annotated[
        str, typer.Argument(metavar="POD", help="NAME or NAMESPACE/NAME; or an owner, such as job/NAME.")
    ],
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Say why a pod waits and what would let it fit, or why it is where it is."""
    from moorage.controller.components import snapshot
    from moorage.controller.explain import explain_pod
    from moorage.controller.workloads import find_pod
    from moorage.runtime.settings import Settings

    settings = Settings(config, overrides or ())
    runtime, components = with_cluster(kubeconfig, context, lambda client: snapshot(client, settings))
    found = find_pod(runtime.pods.items, pod, namespace or runtime.client.namespace)
    (print_json if output is Format.JSON else _print_explanation)(explain_pod(runtime, components, found))


def _print_explanation(explanation: "Explanation") -> None:
    say(f"{explanation.pod}: {explanation.state}. {explanation.summary}")
    for note in explanation.notes:
        say(note)
    for group in explanation.refused:
        others = [name for name in group.nodes if name != group.closest]
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        say()
        say(f"{group.closest} (likewise {', '.join(others[:3])}{more})" if others else group.closest)
        for obstacle in group.obstacles:
            named = obstacle.reason in obstacle.problem
            say(f"  {obstacle.problem}" if named else f"  {obstacle.reason}: {obstacle.problem}")
            say(f"    to fit: {obstacle.fix}")


def audit(kubeconfig: Kubeconfig = None, context: Context = None, output: Output = Format.TABLE) -> None:
    """Recompute usage from a fresh listing, and exit 1 if anything is over-booked."""
    from moorage.controller.components import all_components

    async def check(client: "Client") -> "list[Finding]":
        return [finding for component in all_components() for finding in await component.audit(client)]

    findings = with_cluster(kubeconfig, context, check)
    if output is Format.JSON:
        print_json(findings)
    elif findings:
        print_table(("SUBJECT", "PROBLEM"), ((finding.subject, finding.problem) for finding in findings))
    else:
        say("Clean: nothing is over-booked.")
    if findings:
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    for command in (status, explain, audit):
        app.command(rich_help_panel="Look at the fleet")(command)
