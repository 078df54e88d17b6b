"""Recomputes what every node and card holds from a fresh listing.

This shares the decoders of `api` with the scheduler, and on purpose nothing of the ledger or of placement.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from moorage.api import hami, quantity
from moorage.api.hami import mig
from moorage.api.hami.vendors import VENDORS
from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import Container, Pod
from moorage.errors import InputError, some
from moorage.runtime.component import Finding

Tally = Counter[tuple[str, str]]
"""Amounts by (card id, or "" for the node itself; what is counted)."""


def audit_fleet(nodes: Iterable[Node], pods: Iterable[Pod]) -> Iterator[Finding]:
    by_node: dict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        if not pod.ended:
            by_node[pod.spec.node_name].append(pod)
    for node in nodes:
        if not node.virtual:
            yield from _audit_node(node, by_node[node.key])


def _audit_node(node: Node, pods: list[Pod]) -> Iterator[Finding]:
    try:
        notes = node.metadata.annotations
        registered = [
            c for v in VENDORS for c in hami.decode_registration(notes.get(v.registration, "[]"), v)
        ]
    except InputError as error:
        yield Finding(f"node {node.key}", str(error))
        return
    offered: Tally = Counter(
        {("", r): quantity.amount(r, text) for r, text in node.status.allocatable.items()}
    )
    for card in registered:
        offered.update({(card.id, "MiB"): card.devmem or 1, (card.id, "cores"): card.most_cores})
        spans = (span for profile in card.profiles or () for span in profile.placements)
        offered.update({(card.id, f"of slice {number}") for span in spans for number in span.slices})
        offered[card.id, "seats"] = card.count
    held: Tally = Counter()
    holders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for pod in pods:
        try:
            charge = _charge(pod)
        except InputError as error:
            yield Finding(f"pod {pod.key}", str(error))
            continue
        held += charge
        for key in charge:
            holders[key].append(pod.key)
    listed = {"", *(card.id for card in registered)}
    for card_id in sorted({card_id for card_id, _ in held} - listed):
        problem = f"the node does not list it, yet it is held by {_some(holders[card_id, 'seats'])}"
        advice = "If the id is wrong, the card that is really in use looks free"
        yield Finding(f"card {card_id} of node {node.key}", f"{problem}. {advice}")
    for (card_id, what), amount in sorted(held.items()):
        if card_id in listed and amount > offered[card_id, what]:
            subject = f"card {card_id} of node {node.key}" if card_id else f"node {node.key}"
            numbers = f"{quantity.show(what, amount)} {what} of {quantity.show(what, offered[card_id, what])}"
            yield Finding(subject, f"over-booked: {numbers}, held by {_some(holders[card_id, what])}")
    if registered and held["", hami.GPU]:
        idle = sum(not held[card.id, "seats"] for card in registered)
        if idle < held["", hami.GPU]:
            problem = f"{_some(holders['', hami.GPU])} took {held['', hami.GPU]} unnamed cards"
            yield Finding(f"node {node.key}", f"over-booked: {problem}, and others leave only {idle} idle")


def _charge(pod: Pod) -> Tally:
    notes, spec = pod.metadata.annotations, pod.spec
    containers = spec.init_containers + spec.containers
    asked = {name for c in containers for name in (*c.resources.requests, *c.resources.limits)}
    vendor = next((v for v in VENDORS if asked.intersection(v.resources) and v.allocated in notes), None)
    named = notes.get(hami.ASSIGNED_NODE) == spec.node_name and vendor is not None
    entries = hami.decode_allocation(notes[vendor.allocated], vendor) if vendor and named else ()
    if entries and mig.ALLOCATIONS in notes:
        entries = hami.with_instances(entries, notes[mig.ALLOCATIONS])
    placed = len(entries) == len(containers)
    steady: Tally = Counter()
    starting: Tally = Counter()
    for place, container in enumerate(containers):
        own, cards = _requests(container, count_cards=not named), _cards(entries[place] if placed else ())
        if place < len(spec.init_containers) and container.restart_policy != "Always":
            starting |= steady + own + (Counter() if pod.initialized else cards)
        else:
            steady += own + cards
    total = steady | starting
    for entry in () if placed else entries:
        total += _cards(entry)
    for name in pod.resources_by_claim:
        del total["", name]
    for name, text in spec.resources.requests.items() if spec.resources else ():
        total["", name] = quantity.amount(name, text)
    total.update({("", name): quantity.amount(name, text) for name, text in (spec.overhead or {}).items()})
    return total + Counter({("", "pods"): 1})


def _requests(container: Container, *, count_cards: bool) -> Tally:
    return Counter(
        {
            ("", name): quantity.amount(name, text)
            for name, text in (container.resources.limits | container.resources.requests).items()
            if name not in hami.RESOURCES or (name == hami.GPU and count_cards)
        }
    )


def _cards(entry: Iterable[hami.Grant]) -> Tally:
    tally: Tally = Counter()
    for card, memory_mib, cores, instance in entry:
        tally.update({(card, "MiB"): memory_mib, (card, "cores"): cores, (card, "seats"): 1})
        tally.update((card, f"of slice {number}") for number in (instance[1].slices if instance else ()))
    return tally


def _some(pods: list[str]) -> str:
    return some(sorted(pods), 5)
