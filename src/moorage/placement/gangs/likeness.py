"""Which members could swap their places with no filter noticing."""

from collections.abc import Hashable, Mapping, Sequence

from moorage.ledger.claims import PodTerm
from moorage.placement.model.requests import Request
from moorage.placement.queue.equivalence import Equivalence
from moorage.placement.queue.waiting import Waiting


def hard_terms(request: Request) -> list[PodTerm]:
    """Its affinity, anti-affinity and spread, as far as they must hold."""
    repels = request.pod_info.repels if request.pod_info else ()
    return [*request.needs, *repels, *(spread.term for spread in request.spreads if spread.required)]


def alike(
    equivalence: Equivalence, members: Sequence[Waiting], apart: Mapping[str, Hashable] | None = None
) -> list[list[Waiting]]:
    """The members in classes, in the order of the first of each. `apart` tells more of them apart, by id."""
    terms = {term for member in members for term in hard_terms(member.request)}
    keys = {requirement.key for term in terms for requirement in term.selector}
    classes: dict[Hashable, list[Waiting]] = {}
    for member in members:
        pod_info = member.request.pod_info
        labels = tuple(label for label in pod_info.labels if label[0] in keys) if pod_info and keys else ()
        key = (equivalence.key(member), labels, apart[member.id] if apart else None)
        classes.setdefault(key, []).append(member)
    return list(classes.values())
