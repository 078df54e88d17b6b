"""What a selector can see of a device."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from moorage.api.cel.values import Domains, Quantity, Version


@dataclass(eq=False)
class DeviceFacts:
    """Names are as in the slice: `DOMAIN/NAME`, or `NAME` for one in the driver's domain."""

    driver: str
    attributes: Mapping[str, int | bool | str | Version]
    capacity: Mapping[str, str]
    allow_multiple_allocations: bool = False

    def key(self, reads: frozenset[str] | None) -> Hashable:
        """Equal for devices that a selector with these `reads` cannot tell apart."""
        names = self.attributes.keys() | self.capacity.keys() if reads is None else reads
        values = []
        for name in names:
            attribute = self._find(self.attributes, name)
            # The type is there because Python takes True for 1.
            values.append((name, type(attribute), attribute, self._find(self.capacity, name)))
        return self.driver, self.allow_multiple_allocations, frozenset(values)

    @cached_property
    def variable(self) -> dict[str, Any]:
        """The value of `device`."""
        return {
            "driver": self.driver,
            "attributes": self._by_domain(self.attributes),
            "capacity": self._by_domain({name: Quantity(text) for name, text in self.capacity.items()}),
            "allowMultipleAllocations": self.allow_multiple_allocations,
        }

    def _find(self, values: Mapping[str, Any], name: str) -> Any:
        bare = name.removeprefix(f"{self.driver}/")
        return values.get(f"{self.driver}/{bare}", values.get(bare))

    def _by_domain(self, values: Mapping[str, Any]) -> Domains:
        domains = Domains()
        for name in values:
            domain, _, bare = name.rpartition("/")
            domains.setdefault(domain or self.driver, {})[bare] = self._find(values, name)
        return domains
