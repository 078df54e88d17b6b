"""One attempt to bind one pod."""

import asyncio
from dataclasses import dataclass, field

from moorage.api.k8s.pods import Pod
from moorage.placement.listers.storage import VolumeChoice
from moorage.placement.model.placement import Placement
from moorage.scheduling.decisions.resource_claims import ClaimUse


@dataclass(slots=True, eq=False)
class BindAttempt:
    pod: Pod
    placement: Placement
    volumes: list[VolumeChoice] = field(default_factory=list)
    claims: list[ClaimUse] = field(default_factory=list)
    failure: str = ""
    may_land: bool = False
    """Whether a Binding has been sent that the API server has not refused."""
    settled: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once the pod has been seen bound, gone or changed, after which there is nothing left to do."""

    def outlasts(self, changed: Pod) -> bool:
        """Whether it can go on with a newer version of its pod.

        Claims can take minutes, and one for extended resources is written into the pod's status.
        """
        if not self.claims or self.may_land or not changed.unbound:
            return False
        before, after = self.pod.metadata, changed.metadata
        return (self.pod.spec, before.labels, before.annotations) == (
            changed.spec,
            after.labels,
            after.annotations,
        )
