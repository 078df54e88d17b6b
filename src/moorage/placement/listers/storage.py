"""What a pod's volume claims need of a node, and which volumes they would take there."""

from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage.api import quantity
from moorage.api.k8s.selectors import compiled, matches
from moorage.api.k8s.storage import (
    NO_PROVISIONER,
    SELECTED_NODE,
    CsiDriver,
    CsiNode,
    PersistentVolume,
    StorageClass,
    VolumeClaim,
)
from moorage.ledger.hosts import Host
from moorage.placement.listers.volume_index import VolumeIndex, capacity_of
from moorage.placement.model.requests import Request

_ZONE_LABELS = {
    f"{prefix}/{name}": f"topology.kubernetes.io/{name}"
    for prefix in ("topology.kubernetes.io", "failure-domain.beta.kubernetes.io")
    for name in ("zone", "region")
}


class Unbound(NamedTuple):
    """A claim that waits for its first consumer."""

    claim: VolumeClaim
    storage_class: StorageClass
    size: int
    own: list[PersistentVolume]
    """The volumes that are set aside for it. If there are any, no other will do."""
    promised: Container[str]
    """The volumes that are being bound to claims."""
    selected_node: str | None


@dataclass
class VolumeNeeds:
    problem: str = ""
    """Why no node will do for now, if so."""
    bound: list[PersistentVolume] = field(default_factory=list)
    unbound: list[Unbound] = field(default_factory=list)
    exclusive: list[str] = field(default_factory=list)


class VolumeChoice(NamedTuple):
    claim: VolumeClaim
    volume: PersistentVolume | None
    """None asks the provisioner for a new one."""


@dataclass
class Storage:
    claims: Mapping[str, VolumeClaim] = field(default_factory=dict)
    volumes: Mapping[str, PersistentVolume] = field(default_factory=dict)
    classes: Mapping[str, StorageClass] = field(default_factory=dict)
    csi_nodes: Mapping[str, CsiNode] = field(default_factory=dict)
    drivers: Mapping[str, CsiDriver] = field(default_factory=dict)
    index: VolumeIndex = field(default_factory=VolumeIndex)
    assumed: dict[str, tuple[str, list[VolumeChoice]]] = field(default_factory=dict)
    """By pod UID, the node and the choices being written, which the objects may not show yet."""

    def needs(self, request: Request) -> VolumeNeeds:
        needs, owners = VolumeNeeds(), dict(request.owned_claims)
        for key in dict.fromkeys(request.pod_info.volume_claims if request.pod_info else ()):
            claim = self.claims.get(key)
            if claim is None:
                return VolumeNeeds(f"volume claim {key} does not exist")
            if problem := self._problem(claim, owners.get(key)):
                return VolumeNeeds(f"volume claim {key} {problem}")
            if "ReadWriteOncePod" in claim.spec.access_modes:
                needs.exclusive.append(key)
            if claim.bound:
                needs.bound.append(self.volumes[claim.spec.volume_name])
            else:
                needs.unbound.append(self._unbound(claim))
        needs.unbound.sort(key=lambda unbound: unbound.size)
        return needs

    def _unbound(self, claim: VolumeClaim) -> Unbound:
        storage_class = self.classes[claim.storage_class]
        own = self._own_volumes(claim)
        return Unbound(claim, storage_class, _size(claim), own, self._promised(), self._selected_node(claim))

    def _problem(self, claim: VolumeClaim, owner_uid: str | None) -> str:
        meta, storage_class = claim.metadata, self.classes.get(claim.storage_class)
        if meta.deletion_timestamp:
            return "is being deleted"
        if owner_uid and not any(o.controller and o.uid == owner_uid for o in meta.owner_references):
            return "was not created for this pod"
        if claim.bound:
            lost = claim.status.phase == "Lost" or claim.spec.volume_name not in self.volumes
            return f"has lost its volume {claim.spec.volume_name}" if lost else ""
        delayed = storage_class and storage_class.volume_binding_mode == "WaitForFirstConsumer"
        return "" if delayed and not claim.spec.volume_name else "is not bound yet"

    def _own_volumes(self, claim: VolumeClaim) -> list[PersistentVolume]:
        named = [
            volume
            for volume in self.index.reserved_for(claim.key)
            if volume.spec.claim_ref and volume.spec.claim_ref.uid in ("", claim.metadata.uid)
        ]
        promised = (self.volumes.get(name) for name, key in self._promised().items() if key == claim.key)
        named += (volume for volume in promised if volume and not volume.spec.claim_ref)
        return [volume for volume in named if capacity_of(volume) >= _size(claim)]

    def _promised(self) -> dict[str, str]:
        """The claim that each volume is being bound to."""
        choices = (choice for _, own in self.assumed.values() for choice in own)
        return {choice.volume.key: choice.claim.key for choice in choices if choice.volume}

    def assume(self, pod_id: str, request: Request, host: Host) -> None:
        """For a member of a plan, since two must not count on one volume."""
        if request.pod_info and request.pod_info.volume_claims:
            choices = self.choose(self.needs(request), host)
            self.assumed[pod_id] = (host.name, [] if isinstance(choices, str) else choices)

    def choose(self, needs: VolumeNeeds, host: Host) -> list[VolumeChoice] | str:
        """A volume for each unbound claim on `host`, or why there is none."""
        choices: list[VolumeChoice] = []
        for unbound in needs.unbound:
            claim = unbound.claim
            if unbound.selected_node not in (None, host.name):
                return f"volume claim {claim.key} is being provisioned on another node"
            taken = {choice.volume.key for choice in choices if choice.volume}
            volume = None if unbound.selected_node else self._smallest(unbound, host, taken)
            if volume:
                choices.append(VolumeChoice(claim, volume))
            elif not unbound.own and self._can_provision(claim, unbound.storage_class, host):
                choices.append(VolumeChoice(claim, None))
            else:
                return f"no volume for claim {claim.key} exists or can be provisioned there"
        return choices

    def _smallest(self, unbound: Unbound, host: Host, taken: set[str]) -> PersistentVolume | None:
        def is_usable(volume: PersistentVolume) -> bool:
            return volume.key not in taken and reaches(volume, host)

        def is_free(volume: PersistentVolume) -> bool:
            return volume.key not in unbound.promised and _serves(volume, unbound.claim) and is_usable(volume)

        found: Iterable[PersistentVolume | None] = [volume for volume in unbound.own if is_usable(volume)]
        if not unbound.own:
            near = self.index.available(unbound.claim.storage_class, host, unbound.size)
            found = (next(filter(is_free, volumes), None) for volumes in near)
        return min(filter(None, found), key=lambda volume: (capacity_of(volume), volume.key), default=None)

    def _selected_node(self, claim: VolumeClaim) -> str | None:
        for node, choices in self.assumed.values():
            if any(choice.claim.key == claim.key and choice.volume is None for choice in choices):
                return node
        return claim.metadata.annotations.get(SELECTED_NODE)

    def _can_provision(self, claim: VolumeClaim, storage_class: StorageClass, host: Host) -> bool:
        if storage_class.provisioner in ("", NO_PROVISIONER):
            return False
        terms = [term.match_label_expressions for term in storage_class.allowed_topologies]
        if terms and not any(t and all(host.labels.get(e.key) in e.values for e in t) for t in terms):
            return False
        driver = self.drivers.get(storage_class.provisioner)
        return not (driver and driver.spec.storage_capacity) or any(
            quantity.parse(pool.maximum_volume_size or pool.capacity) >= _size(claim)
            and matches(compiled(pool.node_topology), host.labels)
            for pool in self.index.capacities(storage_class.key, host)
        )

    def attach_limits(self, host: str) -> dict[str, int]:
        csi_node = self.csi_nodes.get(host)
        drivers = (csi_node.spec.drivers or ()) if csi_node else ()
        return {
            d.name: d.allocatable.count for d in drivers if d.allocatable and d.allocatable.count is not None
        }

    def attachments(self, claim_keys: Iterable[str]) -> set[tuple[str, str]]:
        """The driver and identity of each CSI volume behind these claims."""
        found = set()
        for key in claim_keys:
            claim = self.claims.get(key)
            volume = self.volumes.get(claim.spec.volume_name) if claim else None
            if volume and volume.spec.csi:
                found.add((volume.spec.csi.driver, volume.spec.csi.volume_handle))
            elif claim and not volume and claim.storage_class in self.classes:
                found.add((self.classes[claim.storage_class].provisioner, key))
        return found


def reaches(volume: PersistentVolume, host: Host) -> bool:
    """Whether a volume's node affinity and zone labels allow `host`."""
    affinity = volume.spec.node_affinity
    if affinity and affinity.required and not affinity.required.admits(host.name, host.labels):
        return False
    # A node with no zone labels at all is taken to be in a cluster of one zone.
    return _ZONE_LABELS.keys().isdisjoint(host.labels) or all(
        host.labels.get(label, host.labels.get(_ZONE_LABELS[label])) in value.split("__")
        for label, value in volume.metadata.labels.items()
        if label in _ZONE_LABELS
    )


def _size(claim: VolumeClaim) -> int:
    return quantity.amount("storage", claim.spec.resources.requests.get("storage", "0"))


def _serves(volume: PersistentVolume, claim: VolumeClaim) -> bool:
    offered, wanted = volume.spec, claim.spec
    return (
        volume.status.phase == "Available"
        and not volume.metadata.deletion_timestamp
        and offered.volume_mode == wanted.volume_mode
        and offered.volume_attributes_class_name == wanted.volume_attributes_class_name
        and set(wanted.access_modes) <= set(offered.access_modes)
        and (wanted.selector is None or matches(compiled(wanted.selector), volume.metadata.labels))
    )
