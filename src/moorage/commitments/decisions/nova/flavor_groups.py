"""The FlavorGroups that Nova's flavors make up."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from moorage.api.v1alpha1.flavors import Flavor, FlavorGroup, FlavorGroupSpec

KVM_TYPES = ("qemu", "ch", "")
"""Values of the extra spec `capabilities:hypervisor_type`. A stock flavor has none."""


def discovered_name(group: str) -> str:
    """A group's name need not be a valid name for an object."""
    slug = re.sub("[^a-z0-9]+", "-", group.lower()).strip("-")
    return f"nova-{slug}-{hashlib.sha256(group.encode()).hexdigest()[:6]}"


def is_discovered(group: FlavorGroup) -> bool:
    return group.key == discovered_name(group.name)


def discovered_groups(
    flavors: Iterable[Flavor], stored: Mapping[str, FlavorGroup]
) -> dict[str, FlavorGroupSpec | None]:
    """What to store, by object name. A group that somebody has written replaces the one that was found.

    One that Nova no longer has is kept, since Limes would delete its resources with it.
    """
    by_group = defaultdict(list)
    for flavor in sorted(flavors, key=lambda flavor: flavor.name):
        if flavor.group and flavor.extra_specs.get("capabilities:hypervisor_type", "").lower() in KVM_TYPES:
            by_group[flavor.group].append(flavor)
    specs: dict[str, FlavorGroupSpec | None] = {
        discovered_name(group): FlavorGroupSpec(group, tuple(members)) for group, members in by_group.items()
    }
    return specs | {
        discovered_name(group.name): None for group in stored.values() if not is_discovered(group)
    }
