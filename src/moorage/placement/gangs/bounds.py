"""What a gang's members that run, or have just been placed, leave open to the next: a domain, and a model."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from moorage.api.k8s.selectors import Selector
from moorage.ledger.hosts import Host
from moorage.placement.gangs.gang import RunningMember
from moorage.placement.gangs.groups import GangTerms, Path, groups_along
from moorage.placement.model.requests import Request
from moorage.placement.model.topology import (
    Domain,
    any_domain_of,
    domain_of,
    down_to,
    kept_within,
    selector_of,
)
from moorage.placement.plugins.node_affinity import suits


class Anchors:
    """The domains that the groups with a required level have come to be in."""

    def __init__(self, terms: GangTerms, running: Iterable[RunningMember] = ()) -> None:
        self._terms = terms
        self._members: dict[Path, Counter[Domain]] = {}
        for member in running:
            self.count(member.path, member.host, 1)

    def count(self, path: Path, host: Host, change: int) -> None:
        for own, group in groups_along(self._terms.root, path):
            if group.required and (
                domain := domain_of(host.labels, down_to(self._terms.levels, group.required))
            ):
                members = self._members.setdefault(own, Counter())
                members[domain] += change
                if not members[domain]:
                    del members[domain]

    def domain(self, path: Path) -> Domain | None:
        """Where most of the group is. Nodes may have been relabelled under it."""
        members = self._members.get(path)
        return min(members, key=lambda domain: (-members[domain], str(domain))) if members else None

    def within(self, path: Path) -> Selector:
        """The nodes that a member may go to."""
        selector: Selector = ()
        for own, group in groups_along(self._terms.root, path):
            if group.required:
                domain = self.domain(own)
                selector += selector_of(domain) if domain else any_domain_of(group.required)
        return tuple(dict.fromkeys(selector))


def model_of_peers(request: Request, running: Iterable[RunningMember]) -> str:
    """That of the running members which the request could stand in for. Empty if there are none."""
    cards = sum(card_request.count for card_request in request.card_requests)
    for member in running:
        if cards and member.cards == cards and member.model and suits(member.host, request):
            its_cards = (card for card in member.host.cards if card.model == member.model)
            if any(map(request.rules.models.accepts, its_cards)):
                return member.model
    return ""


def of_model(request: Request, model: str) -> Request:
    models = replace(request.rules.models, exact=(model,))
    return replace(request, rules=replace(request.rules, models=models))


def to_join(
    request: Request, path: Path, terms: GangTerms, anchors: Anchors, running: Sequence[RunningMember]
) -> Request:
    """The request of a member that starts alone beside those that run."""
    if not terms.mixes_models and (model := model_of_peers(request, running)):
        request = of_model(request, model)
    return kept_within(request, anchors.within(path))
