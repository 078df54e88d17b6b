"""Volcano's Queues. `deserved` is the quota, and `capability` the limit."""

from collections.abc import Iterator, Mapping, Sequence

import msgspec

from moorage.api.crd import Manifest
from moorage.api.meta import Wire
from moorage.errors import some
from moorage.teams.commands.convert import drafts
from moorage.teams.commands.convert.drafts import Amount

GROUP = "scheduling.volcano.sh"

_ROOT = "root"
_REASONS = {
    "priority": "spare cards are divided by weight alone",
    "affinity": "give the pods a node affinity, or the team a quota by model",
}


class _Guarantee(Wire):
    resource: dict[str, Amount] = {}


class _Queue(Wire):
    parent: str = ""
    weight: int = 1
    reclaimable: bool = True
    deserved: dict[str, Amount] = {}
    capability: dict[str, Amount] = {}
    guarantee: _Guarantee = msgspec.field(default_factory=_Guarantee)


def queue(source: Manifest, manifests: Sequence[Manifest]) -> Iterator[Manifest | str]:
    if drafts.name_of(source) == _ROOT:
        yield "it stands for the whole fleet, and needs no Team"
        return
    spec = drafts.read_spec(source, _Queue)
    yield from drafts.left_out(source, spec, _REASONS)
    fields = {
        "spec.deserved": spec.deserved,
        "spec.capability": spec.capability,
        "spec.guarantee.resource": spec.guarantee.resource,
    }
    for field, amounts in fields.items():
        if others := sorted(name for name in amounts if not drafts.is_gpu(name)):
            yield f"{field}: {some(others)} left out: a Team counts only GPUs. Use a ResourceQuota"
    deserved, limit, guaranteed = (_gpus(amounts, field) for field, amounts in fields.items())
    if guaranteed:
        yield "spec.guarantee becomes quota, which is lent while idle. To keep cards idle, book a Commitment"
    if not spec.reclaimable:
        yield "spec.reclaimable: false is left out: what a team borrows can be taken back. See minRuntime"

    parents = {drafts.read_spec(one, _Queue).parent for one in drafts.all_of(manifests, GROUP, "Queue")}
    is_leaf = drafts.name_of(source) not in parents
    namespaces: list[str] = []
    if is_leaf:
        namespaces, note = drafts.own_namespace(source, "its PodGroup's queue")
        yield note
    # With a quota of 0 a team still gets its share by weight back, as a Volcano queue does.
    quota = max(deserved or 0, guaranteed or 0)
    yield drafts.team(
        source,
        {
            "parent": "" if spec.parent == _ROOT else spec.parent,
            "namespaces": namespaces,
            "quota": {"gpus": drafts.plain(quota)} if quota or is_leaf else None,
            "limit": None if limit is None else {"gpus": drafts.plain(limit)},
            "weight": spec.weight,
        },
    )


def _gpus(amounts: Mapping[str, Amount], field: str) -> float | None:
    found = [drafts.number(amount, field) for name, amount in amounts.items() if drafts.is_gpu(name)]
    return sum(found) if found else None
