"""Work that waits, and the equivalence classes that it waits in."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from moorage.ledger.claims import Owner
from moorage.placement.model.reasons import Reason, Refusal
from moorage.placement.model.requests import Request

POD_GROUP = "PodGroup"
"""The kind of the owner of a gang's entry."""

Rank = tuple[bool, int, float, int]
"""The order within a namespace: half-bound gangs, then priority, age and arrival."""
Position = tuple[bool, int, tuple[float, ...], int, float]
"""The order between namespaces: half-bound gangs, urgency, standings down the tree, priority and age."""


@dataclass(slots=True, eq=False)
class Waiting:
    """A pod, or a gang that needs several at once."""

    id: str
    owner: Owner
    request: Request
    priority: int = 0
    since: float = 0.0
    preempts: bool = True
    nominated: str = ""
    """The host that an earlier leader was clearing for it."""
    controller: str = ""
    half_bound: bool = False
    """Part of the gang runs already and is useless without the rest, so it goes before all else."""
    reclaims: bool = True
    """Whether it may evict for its team's quota or share."""
    members: tuple[Request, ...] = ()
    """For a gang, the requests of all that it needs at once."""
    is_stand_in: bool = False
    """It holds a place in a plan for a member that is yet to be made, and never starts."""

    @property
    def requests(self) -> tuple[Request, ...]:
        return self.members or (self.request,)

    @property
    def gang(self) -> str:
        return self.request.pod_info.gang if self.request.pod_info else ""


@dataclass(slots=True, eq=False)
class EquivalenceClass:
    key: Hashable
    request: Request
    """That of one member. The others' differ at most in labels that nothing reads."""
    namespace: str
    members: dict[str, tuple[Rank, Waiting]] = field(default_factory=dict)
    labels_checked: Hashable = None
    """What was reading labels when the members were last found to be alike."""
    told: Hashable = None
    """The gist of the last refusal."""
    untold: dict[str, Waiting] = field(default_factory=dict)
    """The members that have joined since."""
    knows_of_backfill: bool = False
    """Whether it has been woken to find that a backfill reservation keeps it off free room."""
    is_starving: bool = False
    """Whether there has been free room that was too little for it, and that smaller work could take."""

    def tell(self, work: Waiting, refusal: Refusal) -> list[Waiting]:
        """The members to whom a refusal of `work` is news, and `work` itself."""
        # A quota's note has its use in it, which drifts all the time.
        note = "" if refusal.reason is Reason.QUOTA else refusal.note
        gist = (refusal.reason, frozenset(refusal.reasons), note)
        untold = self.untold
        self.untold = {}
        if gist == self.told:
            return list(({work.id: work} | untold).values())
        self.told = gist
        return [member for _, member in self.members.values()]
