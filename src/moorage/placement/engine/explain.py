"""Why each group of hosts refuses a request, and what would change that."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from moorage.api.k8s.pods import PREEMPTIBLE
from moorage.ledger.amounts import Amounts
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.pipeline import PipelineRun, existing
from moorage.placement.framework.steps import FilterMask
from moorage.placement.model.pausable import Steps, finish
from moorage.placement.model.reasons import Obstacle, Reason, RefusedGroup, Rejection
from moorage.placement.model.requests import Request
from moorage.placement.plugins.host_fit import cards_and_devices, shortages

_ABOUT_THE_NODE = (
    Reason.NODE_INSUFFICIENT_DEVICE,
    Reason.NO_MATCHING_DEVICE,
    Reason.CARDS_UNAVAILABLE,
    Reason.NODE_CLOSED,
)
_BOOKED = Rejection(
    Reason.BOOKED,
    "the room that is idle there is booked",
    f"wait for the booking to end, or if it lends its cards label the pod {PREEMPTIBLE}: true",
)
_HOSTS_IN_A_STEP = 128


class _RefusingHost(NamedTuple):
    name: str
    nearness: tuple[int, ...]
    rejections: list[Rejection]


def explain_refusals(engine: Engine, view: LedgerView, request: Request) -> list[RefusedGroup]:
    return finish(explain_refusals_in_steps(engine, view, request))


def explain_refusals_in_steps(
    engine: Engine, view: LedgerView, request: Request
) -> Steps[list[RefusedGroup]]:
    """Every rejection of every host, not just its first, so that making the changes named is enough."""
    groups: dict[tuple[str, ...], list[_RefusingHost]] = {}
    for first_row in range(0, len(existing(engine.cycle_state(view, request))), _HOSTS_IN_A_STEP):
        # The ledger may change between two steps, so each has a cycle state of its own.
        run = PipelineRun(engine.cycle_state(view, request), engine.pipeline)
        for host in _refusing_hosts(run, first_row):
            # The reasons about cards come with counts, which would split every host into its own group.
            key = tuple(one.reason + re.sub(r"\d+/\d+ \w+(, )?", "", one.problem) for one in host.rejections)
            groups.setdefault(key, []).append(host)
        yield
    return sorted(map(_group, groups.values()), key=_easiest_first)


def _refusing_hosts(run: PipelineRun, first_row: int) -> Iterator[_RefusingHost]:
    cycle_state = run.cycle_state
    masks = run.masks()
    rows = existing(cycle_state)[first_row : first_row + _HOSTS_IN_A_STEP].nonzero()[0] + first_row
    for row in rows.tolist():
        host_state = cycle_state.view.at(row)
        if rejections := list(dict.fromkeys(_rejections(run, masks, host_state))):
            name = host_state.host.name
            yield _RefusingHost(name, _nearness(cycle_state, name, rejections), rejections)


def _group(hosts: list[_RefusingHost]) -> RefusedGroup:
    hosts = sorted(hosts, key=lambda host: host.name)
    closest = max(hosts, key=lambda host: host.nearness)
    obstacles = [Obstacle(*rejection) for rejection in closest.rejections]
    return RefusedGroup([host.name for host in hosts], closest.name, obstacles)


def _easiest_first(group: RefusedGroup) -> tuple[int, int, int, str]:
    wrong_node = sum(obstacle.reason in _ABOUT_THE_NODE for obstacle in group.obstacles)
    return wrong_node, len(group.obstacles), -len(group.nodes), group.closest


def _rejections(run: PipelineRun, steps: list[FilterMask], host_state: HostState) -> Iterator[Rejection]:
    cycle_state = run.cycle_state
    for step in steps:
        if not step.allowed[host_state.row] and (rejection := step.rejection(host_state)):
            yield rejection
    yield from run.rejections(host_state)
    lacking = list(_lack_of_room(cycle_state, host_state, cycle_state.used(host_state)))
    if lacking and _is_only_booked(cycle_state, host_state):
        yield _BOOKED
    else:
        yield from lacking


def _is_only_booked(cycle_state: CycleState, host_state: HostState) -> bool:
    """Whether the pods that run there leave enough, so that only slots are in the way."""
    claims = host_state.claims.values()
    if not any(claim.slot_group for claim in claims):
        return False
    running = Amounts.sum(claim.amounts for claim in claims if claim.running)
    return not any(_lack_of_room(cycle_state, host_state, running))


def _lack_of_room(cycle_state: CycleState, host_state: HostState, used: Amounts) -> Iterator[Rejection]:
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
