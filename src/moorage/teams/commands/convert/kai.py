"""KAI's Queues. Its quotas are in cards, and a parent's contains its children's, as ours do."""

from collections.abc import Iterator, Sequence

import msgspec

from moorage.api.crd import Manifest
from moorage.api.meta import Wire
from moorage.teams.commands.convert import drafts

GROUP = "scheduling.run.ai"

_UNLIMITED = -1
_REASONS = {
    "priority": "spare cards are divided by weight alone",
    "preemptMinRuntime": "minRuntime holds against other teams only",
}


class _Resource(Wire):
    quota: float = 0
    over_quota_weight: float = 0
    limit: float = 0


class _Resources(Wire):
    gpu: _Resource = msgspec.field(default_factory=_Resource)
    cpu: _Resource | None = None
    memory: _Resource | None = None


class _Queue(Wire):
    parent_queue: str = ""
    display_name: str = ""
    reclaim_min_runtime: str | None = None
    resources: _Resources = msgspec.field(default_factory=_Resources)


def queue(source: Manifest, manifests: Sequence[Manifest]) -> Iterator[Manifest | str]:
    spec = drafts.read_spec(source, _Queue)
    gpu = spec.resources.gpu
    parents = {drafts.read_spec(one, _Queue).parent_queue for one in drafts.all_of(manifests, GROUP, "Queue")}
    yield from drafts.left_out(source, spec, _REASONS)
    for name, other in (("cpu", spec.resources.cpu), ("memory", spec.resources.memory)):
        if other and (other.quota > 0 or other.limit > 0):
            yield f"spec.resources.{name} is left out: a Team counts only GPUs. Use a ResourceQuota"

    limit = None if gpu.limit == _UNLIMITED else gpu.limit
    if limit == 0:
        yield "its GPU limit is 0 or missing, which admits nothing in KAI either"
    if gpu.quota == _UNLIMITED:
        yield "an unlimited quota is left out: the Team is owed what its children are, or nothing"
    elif not gpu.over_quota_weight:
        limit = gpu.quota if limit is None else min(limit, gpu.quota)
        yield "with an overQuotaWeight of 0 it never borrows, so its limit is its quota"

    namespaces: list[str] = []
    is_leaf = drafts.name_of(source) not in parents
    if is_leaf:
        namespaces, note = drafts.own_namespace(source, "the label kai.scheduler/queue")
        yield note
    yield drafts.team(
        source,
        {
            "parent": spec.parent_queue,
            "namespaces": namespaces,
            "quota": None if gpu.quota == _UNLIMITED else {"gpus": drafts.plain(gpu.quota)},
            "limit": None if limit is None else {"gpus": drafts.plain(limit)},
            "weight": drafts.plain(gpu.over_quota_weight) or None,
            "minRuntime": spec.reclaim_min_runtime,
            "preemptWithinTeam": True if is_leaf and gpu.quota == _UNLIMITED else None,
        },
    )
