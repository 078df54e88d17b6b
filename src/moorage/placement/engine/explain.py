"""Why each group of hosts refuses a request, and what would change that."""

import re
from collections.abc import Iterator

import msgspec

from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.pipeline import PipelineRun, existing
from moorage.placement.framework.steps import FilterMask
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import Request
from moorage.placement.plugins.host_fit import cards_and_devices, shortages

_ABOUT_THE_NODE = (
    Reason.NODE_INSUFFICIENT_DEVICE,
    Reason.NO_MATCHING_DEVICE,
    Reason.CARDS_UNAVAILABLE,
    Reason.NODE_CLOSED,
)


class Obstacle(msgspec.Struct):
    reason: Reason
    problem: str
    fix: str


class RefusedGroup(msgspec.Struct, rename="camel"):
    """Hosts that give the same reasons. The words are those of `closest`, where the least has to change."""

    nodes: list[str]
    closest: str
    obstacles: list[Obstacle]


def explain_refusals(engine: Engine, view: LedgerView, request: Request) -> list[RefusedGroup]:
    """Every rejection of every host, not just its first, so that making the changes named is enough."""
    cycle_state = engine.cycle_state(view, request)
    run = PipelineRun(cycle_state, engine.pipeline)
    steps = run.masks()
    groups: dict[tuple[str, ...], dict[str, list[Rejection]]] = {}
    for row in existing(cycle_state).nonzero()[0].tolist():
        host_state = view.at(row)
        if rejections := list(dict.fromkeys(_rejections(run, steps, host_state))):
            # The reasons about cards come with counts, which would split every host into its own group.
            key = tuple(o.reason + re.sub(r"\d+/\d+ \w+(, )?", "", o.problem) for o in rejections)
            groups.setdefault(key, {})[host_state.host.name] = rejections
    explained = []
    for hosts in groups.values():
        closest = max(sorted(hosts), key=lambda name: _nearness(cycle_state, name, hosts[name]))
        explained.append(RefusedGroup(sorted(hosts), closest, [Obstacle(*o) for o in hosts[closest]]))
    return sorted(explained, key=_easiest_first)


def _easiest_first(group: RefusedGroup) -> tuple[int, int, int, str]:
    wrong_node = sum(obstacle.reason in _ABOUT_THE_NODE for obstacle in group.obstacles)
    return wrong_node, len(group.obstacles), -len(group.nodes), group.closest


def _rejections(run: PipelineRun, steps: list[FilterMask], host_state: HostState) -> Iterator[Rejection]:
    cycle_state = run.cycle_state
    for step in steps:
        if not step.allowed[host_state.row] and (rejection := step.rejection(host_state)):
            yield rejection
    yield from run.rejections(host_state)
    used = cycle_state.used(host_state)
    yield from shortages(cycle_state, host_state, used)
    if isinstance(cards := cards_and_devices(cycle_state, host_state, used, ()), Rejection):
        yield cards


def _nearness(cycle_state: CycleState, name: str, rejections: list[Rejection]) -> tuple[int, ...]:
    """How much room a host has of what it lacks."""
    host_state = cycle_state.view.host_state(name)
    assert host_state is not None
    host, used = host_state.host, cycle_state.used(host_state)
    reasons = {rejection.reason for rejection in rejections}
    lacking = {Reason.INSUFFICIENT_CPU: "cpu", Reason.INSUFFICIENT_MEMORY: "memory"}
    cards = zip(host.cards, host_state.card_use(used), strict=True)
    return (
        *(
            host.resources.get(r, 0) - used.resources.get(r, 0)
            for why, r in lacking.items()
            if why in reasons
        ),
        max((card.memory_mib - share.memory_mib for card, share in cards), default=0),
    )
