"""`moorage status` for people: the sums first, and then as much detail as fits on a screen or two."""

from collections import Counter
from typing import TYPE_CHECKING

from moorage.cli.output import print_table, say

if TYPE_CHECKING:
    from moorage.controller.status import CardFigures, CardStatus, FleetStatus

MOST_CARDS = 32
"""With more than these, a line stands for a node and not for a card."""
MOST_NODES = 16
MOST_PODS = 8
_MOST_PROBLEMS = 5
_FIGURES = ("cards", "used", "committed", "lendable", "lent", "draining", "broken", "free")
_HEADERS = tuple(name.upper() for name in _FIGURES)


def print_status(fleet: "FleetStatus", *, wide: bool = False, with_waiting: bool = True) -> None:
    _print_summary(fleet)
    _print_problems(fleet, None if wide else _MOST_PROBLEMS)
    if fleet.summary.total.cards > MOST_CARDS and not wide:
        _print_nodes(fleet)
    elif fleet.summary.total.cards:
        _print_cards(fleet)
    if fleet.waiting and with_waiting:
        _print_waiting(fleet, None if wide else MOST_PODS)


def _print_summary(fleet: "FleetStatus") -> None:
    total = fleet.summary.total
    free = f"{_number(total.free)} free"
    if total.whole_free != total.free:
        free += f" ({total.whole_free} whole)"
    say(f"Nodes: {len(fleet.nodes)}. Cards: {total.cards}, {free}. Pods waiting: {len(fleet.waiting)}.")
    if total.lendable:
        say(f"Booked, idle and lendable: {_number(total.lendable)} more. Preemptible pods can use them now.")
    if total.cards:
        say()
        rows = ((model, *_cells(figures)) for model, figures in fleet.summary.by_model.items())
        print_table(("MODEL", *_HEADERS), rows)


def _print_problems(fleet: "FleetStatus", most: int | None) -> None:
    closed = [node for node in fleet.nodes if node.problem]
    shown = closed[:most]
    if shown:
        say()
    for node in shown:
        say(f"Node {node.name} takes no new GPU pods: {node.problem}")
    if len(closed) > len(shown):
        say(f"And {len(closed) - len(shown)} more. -o wide lists all.")


def _print_nodes(fleet: "FleetStatus") -> None:
    rows = [(name, *_cells(figures)) for name, figures in fleet.summary.by_node.items() if figures.cards]
    say()
    print_table(("NODE", *_HEADERS), rows[:MOST_NODES])
    more = f"And {len(rows) - MOST_NODES} more. " if len(rows) > MOST_NODES else ""
    say(f"{more}To see who holds each card, add --node, --model, --state, --team or -n; or -o wide for all.")


def _print_cards(fleet: "FleetStatus") -> None:
    rows = (
        (node.name, card.index, card.model, _memory(card), f"{card.used_cores}%", state, _holders(card))
        for node in fleet.nodes
        for card, state in zip(node.cards, map(",".join, fleet.states[node.name]), strict=True)
    )
    say()
    print_table(("NODE", "CARD", "MODEL", "MEMORY MiB", "CORES", "STATE", "HELD BY"), rows)


def _print_waiting(fleet: "FleetStatus", most: int | None) -> None:
    shown = fleet.waiting[:most]
    rest = fleet.waiting[len(shown) :]
    say()
    print_table(("WAITING", "REASON", "MESSAGE"), ((pod.name, pod.reason, pod.message) for pod in shown))
    if rest:
        reasons = Counter(pod.reason for pod in rest).most_common()
        counted = ", ".join(f"{count} {reason}" for reason, count in reasons)
        say(f"And {len(rest)} more: {counted}. -o wide lists all.")


def _cells(figures: "CardFigures") -> list[str]:
    return [_number(getattr(figures, name)) for name in _FIGURES]


def _number(cards: float) -> str:
    return f"{cards:.2f}".rstrip("0").rstrip(".")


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
