"""`moorage status`. It reads the API server, and needs no controller."""

from typing import TYPE_CHECKING

import typer

from moorage.cli.options import (
    Config,
    Context,
    Format,
    Kubeconfig,
    Output,
    Overrides,
    with_cluster,
)
from moorage.cli.output import print_result, print_table, say

if TYPE_CHECKING:
    from moorage.controller.status import CardStatus, FleetStatus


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
    print_result(output, fleet_status(runtime), print_status)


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


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Look at the fleet")(status)
