"""Checks the promises from a fresh listing. It shares the readers of objects, and no state of the ledger."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from moorage.api import hami, quantity
from moorage.api.fields import seconds
from moorage.api.k8s.nodes import CORDON, Node
from moorage.api.k8s.pods import BORROWER, PREEMPTIBLE, SLOT, Pod
from moorage.api.meta import moment
from moorage.api.v1alpha1.commitments import Commitment, CommitmentChange, ResourceType
from moorage.api.v1alpha1.faults import repair_note_of
from moorage.api.v1alpha1.reservations import Reservation, ReservationSpec
from moorage.api.v1alpha1.teams import Team
from moorage.commitments.reports.listed_cards import ListedCards
from moorage.runtime.component import Finding

Slots = dict[str, ReservationSpec]


def audit_promises(
    now: float,
    commitments: Sequence[Commitment],
    reservations: Sequence[Reservation],
    changes: Sequence[CommitmentChange],
    nodes: Sequence[Node],
    pods: Sequence[Pod],
    teams: Sequence[Team],
    listed: ListedCards,
) -> Iterator[Finding]:
    slots = {reservation.key: reservation.spec for reservation in reservations}
    entries = [entry for change in changes for entry in change.spec.entries]
    for entry in entries:
        slots = {name: slot for name, slot in (slots | entry.slots).items() if name not in entry.released}
    slots = {name: slot for name, slot in slots.items() if slot.target_host and seconds(slot.end_time) > now}
    on_node: dict[str, Slots] = defaultdict(dict)
    for name, slot in slots.items():
        if not slot.on_hypervisor:
            on_node[slot.target_host][name] = slot
    running: dict[str, list[Pod]] = defaultdict(list)
    for pod in pods:
        if not pod.ended:
            running[pod.spec.node_name].append(pod)
    usable: Counter[str] = Counter()
    for node in nodes:
        if here := on_node.get(node.key):
            cards = listed.of_node(node)
            yield from _promised_twice(now, node, cards, here)
            yield from _squatters(cards, here, running[node.key], teams, listed)
            for slot in here.values():
                usable[slot.commitment] += _usable_gpus(now, node, cards, slot, running[node.key], listed)
    for slot in slots.values():
        if slot.on_hypervisor:
            usable[slot.commitment] += quantity.amount("memory", str(slot.resources.get("memory", 0)))
    changing = {entry.name for entry in entries}
    for commitment in commitments:
        spec = commitment.status.accepted_spec
        if (
            spec
            and spec.holds(now)
            and spec.resource_type is not ResourceType.CORES
            and commitment.key not in changing
        ):
            wanted = spec.gpus.count if spec.gpus else quantity.amount("memory", str(spec.amount))
            if (held := usable[commitment.key]) < wanted:
                amounts = f"{held} of {wanted} GPUs" if spec.gpus else f"{held >> 20} of {wanted >> 20} MiB"
                yield Finding(f"commitment {commitment.key}", f"broken promise: {amounts} are held")


def _usable_gpus(
    now: float,
    node: Node,
    cards: dict[str, hami.RegisteredCard],
    slot: ReservationSpec,
    pods: Sequence[Pod],
    listed: ListedCards,
) -> int:
    """A cordoned node takes no new pod, so a slot that has begun there is worth only what runs on it."""
    closed = repair_note_of(node).closed
    working = {c.id for c in slot.cards if c.id in cards and cards[c.id].health and c.id not in closed}
    is_counted = slot.gpus is not None and not slot.cards
    held = slot.gpus.count if slot.gpus and is_counted else len(working)
    is_cordoned = node.spec.unschedulable and not any(t.tolerates(CORDON) for t in slot.tolerations)
    if not is_cordoned or seconds(slot.start_time, now) > now:
        return held
    staying = [pod for pod in pods if not pod.terminating]
    if is_counted:
        limits = (container.resources.limits for pod in staying for container in pod.spec.containers)
        return min(held, sum(quantity.amount(hami.GPU, asked.get(hami.GPU, "0")) for asked in limits))
    return len(working & {card for _, card, _ in listed.memory_held(staying)})


def _promised_twice(
    now: float, node: Node, cards: dict[str, hami.RegisteredCard], slots: Slots
) -> Iterator[Finding]:
    limits = {f"MiB of card {card.id}": card.devmem for card in cards.values()}
    limits |= {f"cores of card {card.id}": card.devcore for card in cards.values()}
    limits |= {name: quantity.amount(name, text) for name, text in node.status.allocatable.items()}
    reported: set[str] = set()
    for instant in sorted({max(seconds(slot.start_time, now), now) for slot in slots.values()}):
        live = {n: s for n, s in slots.items() if seconds(s.start_time, now) <= instant < seconds(s.end_time)}
        held: Counter[str] = Counter()
        for slot in live.values():
            held.update({name: quantity.amount(name, str(text)) for name, text in slot.resources.items()})
            held[hami.GPU] += slot.gpus.count if slot.gpus and not slot.cards else 0
            for card in slot.cards:
                held.update(
                    {f"MiB of card {card.id}": card.memory_mib, f"cores of card {card.id}": card.cores}
                )
        for what in sorted(held.keys() - reported):
            if held[what] > limits.get(what, math.inf):
                reported.add(what)
                when = f"{moment(instant):%Y-%m-%dT%H:%M:%SZ}"
                problem = f"{held[what]} {what} of {limits[what]} at {when}, among {', '.join(sorted(live))}"
                yield Finding(f"node {node.key}", f"promised twice: {problem}")


def _squatters(
    cards: dict[str, hami.RegisteredCard],
    slots: Slots,
    pods: Iterable[Pod],
    teams: Sequence[Team],
    listed: ListedCards,
) -> Iterator[Finding]:
    """Pods that will never have to leave, on memory that a slot holds for another team."""
    taken: dict[str, list[tuple[Pod, int]]] = defaultdict(list)
    for pod, card_id, memory_mib in listed.memory_held(pod for pod in pods if not _will_leave(pod)):
        taken[card_id].append((pod, memory_mib))
    members = {team.key: team.spec.namespaces for team in teams}
    for name, slot in slots.items():
        own = members.get(slot.team, (slot.team.removeprefix("namespace/"),))
        for card in slot.cards:
            others = [(pod, mib) for pod, mib in taken[card.id] if pod.metadata.namespace not in own]
            if (
                others
                and card.id in cards
                and sum(mib for _, mib in others) + card.memory_mib > cards[card.id].devmem
            ):
                names = ", ".join(sorted({pod.key for pod, _ in others}))
                yield Finding(
                    f"slot {name}", f"broken promise: {names} cannot be evicted from card {card.id}"
                )


def _will_leave(pod: Pod) -> bool:
    meta = pod.metadata
    is_evictable = meta.labels.get(PREEMPTIBLE) == "true" or meta.annotations.get(BORROWER)
    return bool(
        is_evictable or meta.annotations.get(SLOT) or pod.terminating or pod.spec.active_deadline_seconds
    )
