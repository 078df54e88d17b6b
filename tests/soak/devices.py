"""No device is given out twice, a running pod has its claims, and at rest no claim is held by nobody."""

from tests.soak.stored import asked, cards_of, ended, grants, name_of, node_of, notes, running_on
from tests.support.dra_inventory import claim_names, results_of, selects

_FINALIZER = "resource.kubernetes.io/delete-protection"
_EXTENDED = "resource.kubernetes.io/extended-resource-claim"


def misallocated(world, event, old):
    if event.kind == "pods" and _runs(event.item):
        yield from _unserved(world, event.item)
        if not node_of(old):
            yield from _given_both_ways(world, node_of(event.item))
    elif event.kind == "resourceclaims":
        claim = event.item or {}
        if results_of(claim) and results_of(claim) != results_of(old or {}):
            yield from _overallocated(world, claim)
        if results_of(claim) and _FINALIZER not in claim["metadata"].get("finalizers", ()):
            yield event.key, "it is allocated without the finalizer"
        for pod in filter(_runs, _consumers(world, old).values() if old else ()):
            yield from _unserved(world, pod)


def held_by_nobody(world):
    """Only at rest: each of these is a step on the way to a Binding, or back from one."""
    for key, claim in world["resourceclaims"].items():
        consumers = _consumers(world, claim)
        if idle := [name for name, pod in consumers.items() if not _runs(pod)]:
            yield key, f"it is reserved for {', '.join(idle)}, which waits, has ended or has gone"
        elif not consumers and results_of(claim):
            yield key, "it is allocated, and reserved for no pod"
        elif not consumers and _EXTENDED in notes(claim):
            yield key, "it was made for a pod's limits, and no pod runs with it"


def placeable(world):
    """The keys of the waiting pods, but for those whose named claim has been deleted."""
    claims = world["resourceclaims"]
    lasting = {key for key, claim in claims.items() if "deletionTimestamp" not in claim["metadata"]}
    found = []
    for key, pod in world["pods"].items():
        names = filter(None, (one.get("resourceClaimName") for one in pod["spec"].get("resourceClaims", ())))
        if not node_of(pod) and all(f"{pod['metadata']['namespace']}/{name}" in lasting for name in names):
            found.append(key)
    return found


def _runs(pod):
    return bool(node_of(pod)) and not ended(pod)


def _consumers(world, claim):
    """By name, each pod that it is reserved for, or None if that has gone."""
    found = {}
    for entry in claim.get("status", {}).get("reservedFor", ()):
        pod = world["pods"].get(f"{claim['metadata']['namespace']}/{entry['name']}")
        found[entry["name"]] = pod if pod and pod["metadata"]["uid"] == entry["uid"] else None
    return found


def _overallocated(world, claim):
    pools = {result["pool"] for result in results_of(claim)}
    holders = {}
    for key, other in world["resourceclaims"].items():
        if results := [result for result in results_of(other) if result["pool"] in pools]:
            holders[key] = results
    results = [result for held in holders.values() for result in held]
    for kind, what in world.hardware.inventory.overbooked(results):
        yield "/".join(what), f"{kind}, by {name_of(claim)} among {', '.join(holders)}"
    for pool in pools:
        yield from _given_both_ways(world, pool)


def _given_both_ways(world, node):
    """Where the soak's nodes have a plugin beside a driver, a claim takes a whole card."""
    if not cards_of(world["nodes"].get(node)):
        return
    by_plugin = {card: name_of(pod) for pod in running_on(world, node) for card, _, _ in grants(pod)}
    for key, claim in world["resourceclaims"].items():
        if any(result["pool"] == node for result in results_of(claim)):
            for card, _, _ in world.hardware.claim_grants(claim):
                if card in by_plugin:
                    yield card, f"claim {key} holds it, and the plugin has given it to {by_plugin[card]}"


def _unserved(world, pod):
    meta = pod["metadata"]
    node = world["nodes"].get(node_of(pod))
    for name in claim_names(pod):
        claim = world["resourceclaims"].get(f"{meta['namespace']}/{name}")
        if not (claim and results_of(claim) and _consumers(world, claim).get(meta["name"])):
            yield name_of(pod), f"it runs, and claim {name} is not allocated and reserved for it"
        elif not _reaches(world, claim, node):
            yield name_of(pod), f"claim {name} does not reach {node_of(pod)}"
    if world.hardware.cards(node_of(pod)) and not cards_of(node):
        yield from _short_of_its_limits(world, pod)


def _reaches(world, claim, node):
    devices = world.hardware.inventory.devices
    held = (devices[result["driver"], result["pool"], result["device"]] for result in results_of(claim))
    selector = claim["status"]["allocation"].get("nodeSelector")
    return selects(selector, node) and all(device.is_on(node) for device in held)


def _short_of_its_limits(world, pod):
    """On a node with only a driver, a claim that was made for the pod must hold what its limits ask for."""
    name = pod["status"].get("extendedResourceClaimStatus", {}).get("resourceClaimName")
    claim = world["resourceclaims"].get(f"{pod['metadata']['namespace']}/{name}", {})
    given = world.hardware.claim_grants(claim)
    cards = world.hardware.cards(node_of(pod))
    is_short = any(
        mib < (asked(pod, "nvidia.com/gpumem") or cards[card]["devmem"])
        or cores < asked(pod, "nvidia.com/gpucores")
        for card, mib, cores in given
        if card in cards
    )
    if is_short or len({card for card, _, _ in given}) != asked(pod, "nvidia.com/gpu"):
        yield name_of(pod), f"it was given {given} on {node_of(pod)}, which is not what it asked for"
