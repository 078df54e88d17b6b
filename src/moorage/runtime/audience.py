"""Who reads an answer or a message, and so which names it may hold.

Messages are written in full, for an administrator. One that a team can read passes through `conceal`, which
knows the two ways in which they name somebody: `NAMESPACE/NAME`, and `slot NAME`.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

from moorage.placement.sources.pods import slot_id

if TYPE_CHECKING:
    from moorage.runtime.runtime import Runtime

OTHERS_WORK = "another team's work"
OTHERS_SLOT = "slot of another team"

_NAME = r"[a-z0-9](?:[-.a-z0-9]*[a-z0-9])?"
_WORK = re.compile(
    r"(?<![-./\w])(?:(?:Pod|PodGroup|ResourceClaim|pod|gang) )?"
    rf"(?P<namespace>{_NAME})/{_NAME}(?:/{_NAME})*(?: of team (?:namespace/)?{_NAME})?"
)
_SLOT = re.compile(rf"\bslot (?P<name>{_NAME})(?: of commitment {_NAME})?")
_REPEATED = re.compile(rf"{OTHERS_WORK}(?:, {OTHERS_WORK})+")


@dataclass(frozen=True)
class Audience:
    team: str = ""
    namespaces: frozenset[str] = frozenset()
    """Those whose objects it may be shown."""
    _runtime: "Runtime | None" = None

    @classmethod
    def everyone(cls) -> "Audience":
        """An administrator, from whom nothing is kept."""
        return cls()

    @classmethod
    def of_namespace(cls, runtime: "Runtime", namespace: str) -> "Audience":
        return cls(runtime.ledger.teams.payer(namespace), frozenset([namespace]), runtime)

    @classmethod
    def of_team(cls, runtime: "Runtime", team: str) -> "Audience":
        return cls(team, runtime.ledger.teams.namespaces(team), runtime)

    @property
    def is_everyone(self) -> bool:
        return self._runtime is None

    def sees(self, namespace: str) -> bool:
        return self.is_everyone or namespace in self.namespaces

    def conceal(self, text: str) -> str:
        """The text, without the names of other teams, their work or their bookings."""
        runtime = self._runtime
        if runtime is None:
            return text

        def work(found: re.Match[str]) -> str:
            namespace = found["namespace"]
            # `8/8` and `nvidia.com/gpu` have the same shape.
            is_namespace = namespace in runtime.engine.listers.namespace_labels
            is_others = is_namespace and runtime.ledger.teams.payer(namespace) != self.team
            return OTHERS_WORK if is_others else found[0]

        def slot(found: re.Match[str]) -> str:
            claim = runtime.ledger.claim(slot_id(found["name"]))
            return OTHERS_SLOT if claim and claim.team != self.team else found[0]

        return _REPEATED.sub(OTHERS_WORK, _SLOT.sub(slot, _WORK.sub(work, text)))
