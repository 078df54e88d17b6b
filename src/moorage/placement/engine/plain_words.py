"""What a pod asked for and what to change, for somebody who knows none of the reasons' names.

It reads the counts of a refusal and the fleet's types of card, and looks at no host, so it costs the same on
any fleet.
"""

from moorage.api import hami, quantity
from moorage.errors import some
from moorage.ledger.amounts import CPU, MEMORY
from moorage.ledger.ledger import Ledger
from moorage.placement.model.reasons import Reason, Refusal
from moorage.placement.model.requests import CardRequest, Request, Role

_WAIT = "wait for pods to end"
_BUSY = (
    Reason.CARD_INSUFFICIENT_MEMORY,
    Reason.CARD_INSUFFICIENT_CORE,
    Reason.CARD_COMPUTE_UNITS_EXHAUSTED,
    Reason.CARD_TIME_SLICING_EXHAUSTED,
    Reason.EXCLUSIVE_CONFLICT,
    Reason.DEVICES_IN_USE,
    Reason.DEVICE_CAPACITY,
)
# The first that a refusal has is the one to tell, since its nodes came closest to taking the pod.
_ADVICE = {
    Reason.KEPT: "The free room is kept for work that is ahead of it. With a short activeDeadlineSeconds "
    "it could start meanwhile.",
    **dict.fromkeys(_BUSY, f"The GPUs that would suit it are taken: {_WAIT}, or ask for less."),
    Reason.INSUFFICIENT_CPU: f"No node that suits it has that much CPU free: ask for less, or {_WAIT}.",
    Reason.INSUFFICIENT_MEMORY: f"No node that suits it has that much memory free: ask for less, or {_WAIT}.",
    Reason.INSUFFICIENT_RESOURCE: f"A resource in its limits is short everywhere: ask for less, or {_WAIT}.",
    Reason.TOO_MANY_PODS: f"The nodes that suit it run as many pods as they may: {_WAIT}.",
    Reason.NUMA_NOT_FIT: f"No node has that many GPUs free on one NUMA node: remove {hami.NUMA_BIND}.",
    Reason.CARD_UUID_MISMATCH: "No node has a GPU with an id that it allows: check "
    f"{hami.USE_CARDS} and {hami.AVOID_CARDS}.",
    Reason.CARD_MIG_INFEASIBLE: f"No GPU has room for a MIG instance of that size: ask for less, or {_WAIT}.",
    Reason.WHOLE_CARDS_ONLY: f"The nodes that suit it cannot share a GPU: ask for {hami.GPU} alone.",
    **dict.fromkeys(
        (Reason.POD_AFFINITY, Reason.POD_ANTI_AFFINITY, Reason.TOPOLOGY_SPREAD),
        "Its rules about other pods leave no node: relax its pod affinity or topology spread.",
    ),
    Reason.HOST_PORT: "Its hostPort is in use on every node that suits it: remove or change it.",
    **dict.fromkeys(
        (
            Reason.VOLUME_NOT_READY,
            Reason.VOLUME_IN_USE,
            Reason.VOLUME_UNREACHABLE,
            Reason.VOLUME_ATTACH_LIMIT,
        ),
        "No node that suits it can mount its volumes now: check its PersistentVolumeClaims.",
    ),
    **dict.fromkeys(
        (
            Reason.NODE_CLOSED,
            Reason.NODE_CORDONED,
            Reason.CARD_CORDONED,
            Reason.CARD_NOT_HEALTH,
            Reason.CARDS_UNAVAILABLE,
        ),
        "Nodes or GPUs that might suit it are out of service: wait, or tell an administrator.",
    ),
    Reason.UNTOLERATED_TAINT: "Nodes that might suit it have a taint: add a toleration, if they are for you.",
    Reason.CARD_TYPE_MISMATCH: "The nodes that it may use have other GPU models: allow another model.",
    Reason.NODE_INSUFFICIENT_DEVICE: "No node that it may use has that many GPUs: ask for fewer in each pod.",
    Reason.NO_MATCHING_DEVICE: "No node has a device that its ResourceClaims select: check their selectors.",
    Reason.NODE_AFFINITY: "No node has the labels that it requires: change its nodeSelector or affinity.",
}
_FOR_LACK_OF_ROOM = (*_BUSY, Reason.INSUFFICIENT_CPU, Reason.INSUFFICIENT_MEMORY)
_BOOKED = "Booked GPUs are kept for their team, even while they are idle."


def asked_for(request: Request) -> str:
    """Such as "2 whole GPUs (model h100), 8 CPUs and 64Gi of memory"."""
    parts = [_cards(one, request) for one in _card_requests(request)]
    if request.devices and request.devices.claims:
        parts.append("the devices of its ResourceClaims")
    resources = dict(request.resources)
    if cpu := resources.get(CPU):
        parts.append(f"{cpu / 1000:g} CPU{'s' * (cpu > 1000)}")
    if memory := resources.get(MEMORY):
        parts.append(f"{quantity.show(MEMORY, memory)} of memory")
    *first, last = parts or ["no GPU, CPU or memory"]
    return f"{', '.join(first)} and {last}" if first else last


def advice(ledger: Ledger, request: Request, refusal: Refusal) -> str:
    """Empty where the reasons allow none."""
    if never := _no_such_card(ledger, request):
        return never
    reason = next((reason for reason in _ADVICE if reason in refusal.reasons), None)
    if reason is None:
        return ""
    is_booked = ledger.slot_groups and reason in _FOR_LACK_OF_ROOM
    return f"{_ADVICE[reason]} {_BOOKED}" if is_booked else _ADVICE[reason]


def in_plain_words(ledger: Ledger, request: Request, refusal: Refusal) -> str:
    """The refusal's own words come last."""
    sentences = (f"It asks for {asked_for(request)}.", advice(ledger, request, refusal), str(refusal))
    return " ".join(filter(None, sentences))


def _card_requests(request: Request) -> list[CardRequest]:
    """An init container's cards are used again by the others, so they are told only if they are all."""
    wanted = request.container_card_requests
    return [one for one in wanted if one.role is not Role.INIT] or list(wanted)


def _cards(wanted: CardRequest, request: Request) -> str:
    if wanted.memory_mib or wanted.memory_percent < 100:
        memory = (
            f"{wanted.memory_mib} MiB" if wanted.memory_mib else f"{wanted.memory_percent}% of the memory"
        )
        cores = f" and {wanted.cores}% of the cores" if wanted.cores else ""
        cards = "1 GPU" if wanted.count == 1 else f"each of {wanted.count} GPUs"
        words = f"{memory}{cores} of {cards}"
    else:
        words = f"{wanted.count} whole GPU{'s' * (wanted.count > 1)}"
    models = request.rules.models
    named = [models.named] if models.named else [*models.use, *models.exact]
    return f"{words} (model {some(named)})" if named else words


def _no_such_card(ledger: Ledger, request: Request) -> str:
    """Why waiting would not help, if no working card of the fleet is of that model or size."""
    cards = ledger.cards.by_type
    if not (cards and request.container_card_requests):
        return ""
    suitable = [card for card in cards if request.rules.models.accepts(card)]
    if not suitable:
        models = some(sorted({card.model or "unnamed" for card in cards}), 8)
        return f"No working GPU is of a model that it allows: choose from {models}."
    largest = max(card.memory_mib for card in suitable)
    # A node with the stock plugin need not publish the size of its cards.
    if 1 < largest < max(one.memory_mib for one in request.container_card_requests):
        return f"No GPU that it allows is that large: ask for {hami.GPU_MEMORY}: {largest} or less."
    return ""
