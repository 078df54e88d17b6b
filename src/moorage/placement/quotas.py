"""ResourceQuotas on the memory and cores of cards. Use is read from the book, so unsent binds count too."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from moorage.api import quantity
from moorage.api.pods import Pod
from moorage.api.quotas import Quota, pod_scopes
from moorage.api.vendors import VENDORS
from moorage.ledger.account import Account
from moorage.ledger.amounts import LOOSE_CARDS, Amounts
from moorage.ledger.hosts import Host
from moorage.placement.charge import peak
from moorage.placement.reasons import Objection, Reason

if TYPE_CHECKING:
    from moorage.placement.scene import Scene

_MEMORY, _CORES = "memory", "cores"


class Limit(NamedTuple):
    quota: Quota
    resource: str
    vendor: str
    measure: str
    most: int

    def charge(self, host: Host, amounts: Amounts) -> int:
        """What `amounts` on `host` count for."""
        if not host.cards or host.cards[0].vendor != self.vendor:
            return 0
        loose = amounts.resources.get(LOOSE_CARDS, 0)
        shares = [*amounts.cards.values(), *[host.cards[0].whole] * loose]
        return sum(share.memory_mib if self.measure == _MEMORY else share.cores for share in shares)


class Quotas:
    def __init__(self, pods: Mapping[str, Pod] | None = None) -> None:
        self.by_namespace: dict[str, dict[str, list[Limit]]] = {}
        self._pods = {} if pods is None else pods

    def put(self, quota: Quota, memory_factor: int = 1) -> None:
        self.remove(quota)
        limits = [
            Limit(quota, resource, vendor.word, measure, quantity.amount(resource, text) * factor)
            for vendor in VENDORS
            for resource, measure, factor in (
                (vendor.memory, _MEMORY, memory_factor),
                (vendor.cores, _CORES, 1),
            )
            if resource and (text := quota.spec.hard.get(f"limits.{resource}")) is not None
        ]
        if limits:
            self.by_namespace.setdefault(quota.metadata.namespace, {})[quota.metadata.name] = limits

    def remove(self, quota: Quota) -> None:
        namespace = quota.metadata.namespace
        if (
            self.by_namespace.get(namespace, {}).pop(quota.metadata.name, None)
            and not self.by_namespace[namespace]
        ):
            del self.by_namespace[namespace]

    def used(self, scene: "Scene", limit: Limit) -> int:
        meta = limit.quota.metadata

        def in_scope(key: str) -> bool:
            pod = self._pods.get(key)
            return pod is None or limit.quota.covers(pod_scopes(pod))

        def held(account: Account) -> int:
            return sum(
                limit.charge(account.host, claim.amounts)
                for claim in account.claims.values()
                if claim.owner.namespace == meta.namespace
                and claim.running
                and (not limit.quota.scoped or in_scope(str(claim.owner)))
            )

        # A quota's scopes cannot be changed, so its UID stands for them.
        key = ("quota", meta.namespace, meta.uid if limit.quota.scoped else "", limit.resource)
        return int(scene.count_in_accounts(key, held).sum())

    def _limits(self, scene: "Scene") -> Iterator[Limit]:
        tenant, rules = scene.request.tenant, scene.request.rules
        if tenant and scene.request.asks:
            for limits in self.by_namespace.get(tenant.namespace, {}).values():
                yield from (
                    x for x in limits if x.vendor == rules.models.vendor and x.quota.covers(rules.scopes)
                )

    def objection(self, scene: "Scene", placed: tuple[Host, Amounts] | None = None) -> Objection | None:
        """Without `placed`, what holds on any host: a percentage of an unknown card then counts as 0."""
        for limit in self._limits(scene) if self.by_namespace else ():
            wanted, used = limit.charge(*placed) if placed else _least(scene, limit), self.used(scene, limit)
            # A quota of 0 blocks even a request whose size is not yet known.
            if (wanted or not limit.most) and used + max(wanted, 1) > limit.most:
                return Objection(
                    Reason.QUOTA,
                    f"quota {limit.quota.key} allows {limit.most} {limit.resource}: "
                    f"{used} in use, {wanted} asked for",
                    "raise the quota, ask for less, or wait for the namespace's pods to end",
                )
        return None


def _least(scene: "Scene", limit: Limit) -> int:
    sizes = (
        (a.role, a.count * (a.memory_mib if limit.measure == _MEMORY else a.cores))
        for a in scene.request.asks
    )
    return peak((role, Amounts({limit.resource: size})) for role, size in sizes).resources.get(
        limit.resource, 0
    )
