"""A node's cards and who holds them, whether a device plugin or a DRA driver publishes them."""

from collections import defaultdict

from kubernetes.utils import parse_quantity

from tests.soak.stored import cards_of, grants
from tests.support.dra_inventory import Inventory, claim_names, device_id, results_of

_MIB = 2**20


class Hardware:
    """It remembers every slice, since a card is still there while its driver restarts."""

    def __init__(self, world):
        self._world = world
        self._inventory = None
        self._driver_cards = {}
        self.slices = {}

    def follow(self, event):
        if event.kind == "resourceslices" and event.item:
            known = self.slices.get(event.key)
            self.slices[event.key] = event.item
            if known is None or known["spec"] != event.item["spec"]:
                self._inventory = None

    @property
    def inventory(self):
        if self._inventory is None:
            self._read_slices()
        return self._inventory

    def _read_slices(self):
        self._inventory = Inventory(list(self.slices.values()), {})
        self._driver_cards = defaultdict(dict)
        for device in self._inventory.devices.values():
            if device.typed("uuid"):
                card = {"type": device["productName"], "devmem": _mib(device.capacity("memory"))}
                self._driver_cards[device.pool][device["uuid"]] = card | {"health": True}

    def cards(self, node):
        """By id, in the form of a plugin's registration."""
        if self._inventory is None:
            self._read_slices()
        return self._driver_cards.get(node, {}) | cards_of(self._world["nodes"].get(node))

    def is_published(self, node):
        """Whether all of its drivers' slices are stored now."""
        stored = self._world["resourceslices"]
        return all(key in stored for key, one in self.slices.items() if one["spec"].get("nodeName") == node)

    def claim_grants(self, claim):
        """Each as (card, MiB, cores). A MIG device is a share of its card."""
        found = []
        for result in results_of(claim):
            device = self.inventory.devices.get(device_id(result))
            card = device and (device.typed("uuid") or device.typed("parentUUID"))
            if card:
                taken = result.get("consumedCapacity") or {"memory": device.capacity("memory")}
                cores = int(parse_quantity(taken.get("cores", 0)))
                found.append((card[1], _mib(parse_quantity(taken["memory"])), cores))
        return found

    def holdings(self, pod):
        """Its grants, by holder: the pod itself for a plugin's cards, and otherwise a claim's key."""
        namespace = pod["metadata"]["namespace"]
        found = {f"{namespace}/{pod['metadata']['name']}": grants(pod)}
        for name in claim_names(pod):
            if claim := self._world["resourceclaims"].get(f"{namespace}/{name}"):
                found[f"claim {namespace}/{name}"] = self.claim_grants(claim)
        return found

    def grants(self, pod):
        return [grant for held in self.holdings(pod).values() for grant in held]


def _mib(amount):
    return int(amount / _MIB)
