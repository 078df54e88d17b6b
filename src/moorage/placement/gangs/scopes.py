"""The choices that bind a whole pod set: one model for equal members, and a domain for the gang's root."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from moorage.placement.gangs.bounds import model_of_peers, of_model
from moorage.placement.gangs.gang import PodSet
from moorage.placement.gangs.room import Room
from moorage.placement.model.placement import Placement
from moorage.placement.model.requests import Request
from moorage.placement.model.topology import Domain
from moorage.placement.packing.shapes import shape_of
from moorage.placement.queue.waiting import Waiting
from moorage.placement.teams.charges import charges_by_model

_MOST_MODEL_CHOICES = 16


class Scope(NamedTuple):
    requests: Mapping[str, Request]
    """By the id of the member, with their models chosen."""
    domain: Domain = ()


def as_written(members: Sequence[Waiting]) -> Scope:
    return Scope({member.id: member.request for member in members})


def model_choices(room: Room, pod_set: PodSet, scope: Scope) -> Iterator[Scope]:
    """The scope with one model for each sort of member. The fleet has room for each sort on its own."""
    sorts: dict[Hashable, list[str]] = {}
    if not pod_set.terms.mixes_models:
        for member, request in scope.requests.items():
            if request.card_requests:
                nodes = (request.node_selector, request.node_affinity)
                sorts.setdefault((shape_of(request).demand, nodes), []).append(member)
    choices = []
    for members in sorts.values():
        models = _models_for(room, pod_set, [scope.requests[member] for member in members])
        if models is not None:
            choices.append([(members, model) for model in models])
    for choice in itertools.islice(itertools.product(*choices), _MOST_MODEL_CHOICES):
        chosen = {
            member: of_model(scope.requests[member], model) for members, model in choice for member in members
        }
        yield scope._replace(requests={**scope.requests, **chosen}) if chosen else scope


def _models_for(room: Room, pod_set: PodSet, requests: Sequence[Request]) -> list[str] | None:
    """Best first. None if there is nothing to choose."""
    first = requests[0]
    models = sorted(charges_by_model([first], room.view.base.cards.by_type))
    if len(models) < 2:
        return None
    if model := model_of_peers(first, pod_set.running):
        return [model]
    if len(requests) < 2:
        return None

    # Members of one sort may differ in CPU and memory.
    cards_alone = replace(first, resources=())
    models = [model for model in models if room.most(of_model(cards_alone, model)).sum() >= len(requests)]
    alone = room.engine.place(room.view, first, reserved=room.reserved)
    favoured = {card.model for card in alone.host.cards} if isinstance(alone, Placement) else set()

    def preference(model: str) -> tuple[int, bool, bool, int]:
        request = of_model(first, model)
        in_slots = int(room.in_slots(request).sum()) if room.has_slots(first) else 0
        free = int(room.free(request).sum())
        return -min(in_slots, len(requests)), free < len(requests), model not in favoured, -free

    return sorted(models, key=preference)
