"""`moorage rollout undo`: back to the packages with which the rollout was last complete."""

import copy

from msgspec.structs import replace

from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.api.v1alpha1.rollouts import RESET_BATCHES, UNDO, NodeRollout, Status, Uninstall
from moorage.errors import MoorageError
from moorage.kube.client import Client
from moorage.maintenance.decisions.revisions import REVISIONS, revision_name, revision_of


async def undone(client: Client, stored: NodeRollout) -> NodeRollout:
    """The rollout as it is to be written. A node that has those packages already is left alone."""
    status = stored.status
    if status.observed_generation != stored.metadata.generation:
        raise MoorageError(f"the controller has not seen the latest spec of {stored.key}. Try again.")
    target = status.previous_revision if status.status is Status.COMPLETE else status.completed_revision
    revision = (
        await client.get(REVISIONS, revision_name(stored, target), SYSTEM_NAMESPACE) if target else None
    )
    if revision is None:
        raise MoorageError(f"rollout {stored.key} has no earlier packages that were complete on its nodes")

    packages = revision.packages
    for name, added in stored.spec.packages.items():
        if name not in packages and added.uninstall.enabled:
            # What it depended on may be going back to another version.
            packages[name] = replace(added, depends_on={}, uninstall=Uninstall(enabled=True, apply=True))
    result = copy.deepcopy(stored)
    result.spec.packages = packages
    # The failures that are being undone may have stopped its batches.
    result.metadata.annotations |= {
        UNDO: revision_of(packages),
        RESET_BATCHES: stored.metadata.resource_version,
    }
    return result
