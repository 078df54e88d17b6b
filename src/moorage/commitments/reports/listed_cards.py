"""The cards of each node and what each pod has of them, read from a listing for the audit."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from moorage.api import hami
from moorage.api.k8s.devices import ResourceSlice
from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.resource_claims import ResourceClaim, claim_keys
from moorage.errors import InputError
from moorage.ledger.devices import DevicePool
from moorage.ledger.hosts import Host
from moorage.placement.sources.device_pools import device_pool
from moorage.placement.sources.gpu_drivers import pool_cards
from moorage.placement.sources.held_devices import stored_devices


class ListedCards:
    """A device plugin tells of cards in annotations, and a DRA driver in ResourceSlices and claims."""

    def __init__(self, slices: Iterable[ResourceSlice], claims: Iterable[ResourceClaim]) -> None:
        by_pool: dict[str, list[ResourceSlice]] = defaultdict(list)
        for one in slices:
            by_pool[one.pool_key].append(one)
        self._pools = {key: device_pool(its_slices) for key, its_slices in by_pool.items()}
        self._pools_on_node: dict[str, list[DevicePool]] = defaultdict(list)
        for pool in self._pools.values():
            self._pools_on_node[pool.node].append(pool)
        self._claims = {claim.key: claim for claim in claims}

    def of_node(self, node: Node) -> dict[str, hami.RegisteredCard]:
        """By id. The plugin's word stands for a card that is published both ways."""
        cards = {
            card.id: hami.RegisteredCard(card.id, devmem=card.memory_mib, devcore=card.cores, health=True)
            for card in self._driver_host(node.key).cards
        }
        # The scheduler's audit reports a registration that cannot be read.
        with contextlib.suppress(InputError):
            registered = hami.decode_registration(node.metadata.annotations.get(hami.REGISTRATION, "[]"))
            cards |= {card.id: card for card in registered}
        return cards

    def memory_held(self, pods: Iterable[Pod]) -> Iterator[tuple[Pod, str, int]]:
        """Each pod, a card of its, and the MiB. A claim that they share counts for the first of them."""
        counted: set[str] = set()
        for pod in pods:
            for grant in _annotated_grants(pod):
                yield pod, grant.card, grant.memory_mib
            for key in claim_keys(pod):
                claim = self._claims.get(key)
                if claim and claim.status.allocation and key not in counted:
                    counted.add(key)
                    _, held = stored_devices(key, claim.status.allocation, self._pools, self._driver_host)
                    for card, share in held.amounts.cards.items():
                        yield pod, card, share.memory_mib

    def _driver_host(self, node: str) -> Host:
        return Host(node, cards=tuple(pool_cards(tuple(self._pools_on_node[node]))))


def _annotated_grants(pod: Pod) -> list[hami.Grant]:
    if hami.GPU in pod.resources_by_claim:
        return []
    try:
        entries = hami.decode_allocation(pod.metadata.annotations.get(hami.ALLOCATED, ""))
    except InputError:
        return []
    return [grant for entry in entries[len(pod.spec.init_containers) :] for grant in entry]
