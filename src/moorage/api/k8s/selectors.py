"""Label and node selectors. The wire forms compile to hashable ones, which key the placement caches."""

import re
from collections.abc import Mapping

from moorage.api.meta import FrozenWire, Wire

_INTEGER = re.compile(r"[+-]?\d{1,19}", re.ASCII)

LabelName = tuple[str, str] | str
"""A key and its value, or a key with any value."""


class Requirement(FrozenWire, frozen=True):
    key: str
    operator: str
    values: tuple[str, ...] = ()

    @property
    def is_positive(self) -> bool:
        """Whether it asks for a label, and not for the lack of one."""
        return self.operator not in ("NotIn", "DoesNotExist")

    @property
    def names(self) -> tuple[LabelName, ...]:
        """The labels that a requirement on pods asks for, or rules out."""
        if self.operator in ("Exists", "DoesNotExist"):
            return (self.key,)
        return tuple((self.key, value) for value in self.values)

    def admits(self, value: str | None) -> bool:
        match self.operator:
            case "In":
                return value in self.values
            case "NotIn":
                return value not in self.values
            case "Exists":
                return value is not None
            case "DoesNotExist":
                return value is None
            case "Gt" | "Lt" if value is not None and len(self.values) == 1:
                if not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(self.values[0])):
                    return False
                difference = int(value) - int(self.values[0])
                return difference > 0 if self.operator == "Gt" else difference < 0
        return False


Selector = tuple[Requirement, ...]
"""Requirements that must all hold. The empty selector matches everything."""

NOTHING: Selector = (Requirement("", "In"),)


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return all(requirement.admits(labels.get(requirement.key)) for requirement in selector)


def equal_to(labels: Mapping[str, str]) -> Selector:
    return tuple(Requirement(key, "In", (value,)) for key, value in sorted(labels.items()))


class LabelSelector(Wire):
    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()


def compiled(selector: LabelSelector | None) -> Selector:
    """An absent selector matches nothing, as in Kubernetes."""
    return NOTHING if selector is None else equal_to(selector.match_labels) + selector.match_expressions


class NodeSelectorTerm(FrozenWire, frozen=True):
    match_expressions: Selector = ()
    match_fields: Selector = ()

    def admits(self, name: str, labels: Mapping[str, str]) -> bool:
        if not self.match_expressions and not self.match_fields:
            return False
        return matches(self.match_expressions, labels) and matches(self.match_fields, {"metadata.name": name})


class NodeSelector(FrozenWire, frozen=True):
    node_selector_terms: tuple[NodeSelectorTerm, ...] = ()

    def admits(self, name: str, labels: Mapping[str, str]) -> bool:
        return any(term.admits(name, labels) for term in self.node_selector_terms)

    @property
    def only_node(self) -> str:
        """Empty unless it selects one node by its name."""
        match self.node_selector_terms:
            case [NodeSelectorTerm(match_fields=[Requirement("metadata.name", "In", [name])])]:
                return name
        return ""
