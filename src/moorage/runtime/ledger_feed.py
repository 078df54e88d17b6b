"""Feeds the ledger with nodes, bound pods and ResourceClaims, and closes a node where one cannot be read."""

from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from moorage.api.k8s.nodes import NODES, Node
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.k8s.resource_claims import claim_keys
from moorage.api.meta import Wire
from moorage.api.v1alpha1.faults import RepairNote, repair_note_of
from moorage.kube.cache import Cache, Unreadable
from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import Claim, HostBlock, Owner
from moorage.ledger.devices import DevicePool
from moorage.ledger.hosts import Card, Host
from moorage.ledger.ledger import Ledger
from moorage.placement.sources.nodes import node_host
from moorage.placement.sources.pods import nominated_claim, nomination_id, pod_claim
from moorage.runtime.device_state import DeviceState

_UNKNOWN_CARD = Card("", 0, "unknown", memory_mib=2**24, seats=100)


class _Spec(Wire):
    node_name: str = ""


class _Status(Wire):
    phase: str = ""


class PodWhereabouts(Wire):
    """What can still be read of a pod that cannot be decoded."""

    spec: _Spec = msgspec.field(default_factory=_Spec)
    status: _Status = msgspec.field(default_factory=_Status)


def close_host(ledger: Ledger, host: str, kind: str, unreadable: Unreadable) -> None:
    """Unknown is not free: the host takes no new work until `reopen_host`."""
    identity = unreadable.identity
    ledger.put(
        Claim(
            id=f"unreadable/{kind}/{identity.key}",
            owner=Owner(kind, identity.namespace, identity.name),
            host=host,
            amounts=Amounts(),
            running=False,
            block=HostBlock(f"{kind} {identity.key}: {unreadable.why}"),
        )
    )


def reopen_host(ledger: Ledger, kind: str, key: str) -> None:
    ledger.release(f"unreadable/{kind}/{key}")


def with_closed_cards(host: Host, note: RepairNote) -> Host:
    """A closed card that is no longer registered stays listed, so that its pods are still seen."""
    if note.card_fault and host.counted:
        return replace(host, cards=(), card_fault=note.card_fault)
    if not note.closed or host.counted:
        return host
    cards = [replace(card, healthy=False) if card.id in note.closed else card for card in host.cards]
    for card_id in sorted(set(note.closed) - {card.id for card in cards}):
        index = min(set(range(len(cards) + 1)) - {card.index for card in cards})
        # Nothing says any more what it was. The cards of one node are nearly always alike.
        like = host.cards[0] if host.cards else _UNKNOWN_CARD
        cards.append(replace(like, id=card_id, index=index, healthy=False))
    return replace(host, cards=tuple(sorted(cards, key=lambda card: card.index)))


class LedgerFeed:
    def __init__(
        self,
        ledger: Ledger,
        nodes: Cache[Node],
        pods: Cache[Pod],
        devices: DeviceState,
        scheduler_names: Collection[str],
        gangs_from_owners: bool = False,
    ) -> None:
        self._gangs_from_owners = gangs_from_owners
        self._scheduler_names = scheduler_names
        self._ledger = ledger
        self._nodes = nodes
        self._device_feed = devices.feed
        self._charges = devices.charges
        devices.feed.pool_listeners.append(self._on_pool)
        nodes.subscribe(self.on_node, self._on_unreadable_node)
        pods.subscribe(self.on_pod, self._on_unreadable_pod)

    def on_node(self, old: Node | None, new: Node | None) -> None:
        if new and not new.virtual:
            self._put_host(new)
        elif old and not old.virtual:
            self._ledger.remove_host(old.key)

    def _put_host(self, node: Node) -> None:
        pools = self._device_feed.pools_on(node.key)
        before = self._ledger.host_state(node.key)
        cards_before = before.host.cards if before else ()
        host = with_closed_cards(node_host(node, pools), repair_note_of(node))
        self._ledger.put_host(host)
        if pools and host.cards != cards_before:
            for pool in pools:
                self._charges.on_pool(pool.key)

    def _on_pool(self, old: DevicePool | None, new: DevicePool | None) -> None:
        pools = list(filter(None, (old, new)))
        for name in {pool.node for pool in pools}:
            node = self._nodes.get(name)
            if node and not node.virtual:
                self._put_host(node)
        for key in {pool.key for pool in pools}:
            self._charges.on_pool(key)

    def _on_unreadable_node(self, name: str, unreadable: Unreadable | None) -> None:
        if unreadable is None:
            reopen_host(self._ledger, NODES.name, name)
        else:
            close_host(self._ledger, name, NODES.name, unreadable)

    def on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod is not None
        # A terminating pod still runs on its card, so only the end of the pod frees it.
        if new is None or new.ended:
            self._charges.end_pod(pod.metadata.uid)
        elif new.spec.node_name and not self._is_virtual(new.spec.node_name):
            last = self._charges.bare(new.metadata.uid)
            self._charges.put_pod(pod_claim(new, last, from_owners=self._gangs_from_owners), claim_keys(new))
        if pod.spec.scheduler_name not in self._scheduler_names:
            self._follow_nomination(pod, is_gone=new is None)

    def _follow_nomination(self, pod: Pod, *, is_gone: bool) -> None:
        """Room that another scheduler has cleared for a pod is not free."""
        uid = pod.metadata.uid
        waits = not (is_gone or pod.ended or pod.terminating or pod.spec.node_name or self._ledger.claim(uid))
        if waits and pod.status.nominated_node_name:
            self._ledger.put(nominated_claim(pod))
        else:
            self._ledger.release(nomination_id(uid))

    def _on_unreadable_pod(self, key: str, unreadable: Unreadable | None) -> None:
        if unreadable is None:
            reopen_host(self._ledger, PODS.name, key)
            return
        pod = unreadable.part(PodWhereabouts)
        node = pod.spec.node_name
        known = self._ledger.claim(unreadable.identity.uid)
        if pod.status.phase in ("Succeeded", "Failed"):
            self._charges.end_pod(unreadable.identity.uid)
            reopen_host(self._ledger, PODS.name, key)
        elif not node or self._is_virtual(node) or (known is not None and known.host == node):
            reopen_host(self._ledger, PODS.name, key)
        else:
            close_host(self._ledger, node, PODS.name, unreadable)

    def _is_virtual(self, name: str) -> bool:
        node = self._nodes.get(name)
        return node is not None and node.virtual
