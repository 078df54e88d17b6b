"""What becomes of a pod whose command may have started on an instance that Moorage did not follow.

That is an instance which was asked for and never seen, or one which started although it was given up. A
request that never arrived looks the same as one whose instance ran and was taken away before any listing.
So a pod that must not be restarted fails, and its Job decides. Any other is rented again.
"""

from msgspec.structs import replace

from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.node_claims import Attempt, ClaimStatus, Ending
from moorage.api.v1alpha1.routing import RESTARTABLE
from moorage.api.v1alpha1.sandboxes import SANDBOXES
from moorage.burst.decisions import transitions
from moorage.burst.decisions.blocks import instant
from moorage.burst.decisions.transitions import Disruption, Why
from moorage.burst.provider import Instance, State


def runs_to_completion(pod: Pod) -> bool:
    """A Sandbox's pod only sleeps, and nobody can have worked in an instance that was never ready."""
    owners = {(owner.api_version, owner.kind) for owner in pod.metadata.owner_references}
    return pod.spec.restart_policy != "Always" and (SANDBOXES.api_version, SANDBOXES.name) not in owners


def runs_at_most_once(pod: Pod) -> bool:
    if pod.metadata.annotations.get(RESTARTABLE) == "true":
        return False
    return runs_to_completion(pod) and pod.spec.restart_policy == "Never"


def never_seen(status: ClaimStatus, pod: Pod, now: float, block_seconds: float) -> ClaimStatus:
    """Closes an attempt that has no instance now, and may have had one."""
    attempt = status.attempt
    assert attempt is not None
    cause = attempt.message or "the controller stopped before it had the answer"
    message = (
        f"{attempt.offer.provider} did not confirm {attempt.instance_name} and does not list it, "
        f"so the command may have run: {cause}"
    )
    status = transitions.closed(status, now, block_seconds)
    return _failed_or_restarted(status, pod, Disruption.OUTCOME_UNKNOWN, message, now)


def has_started_after_all(attempt: Attempt, instance: Instance, pod: Pod) -> bool:
    """Whether a job's instance, which is being deleted to make way for another, has begun its command."""
    if not runs_to_completion(pod) or attempt.started_at or attempt.outcome in ("", Why.RESTARTING):
        return False
    return instance.may_have_started or instance.state in (State.RUNNING, State.ENDED, State.FAILED)


def started_after_all(status: ClaimStatus, pod: Pod, now: float) -> ClaimStatus:
    attempt = status.attempt
    assert attempt is not None
    message = f"the command had started when its instance was given up: {attempt.outcome}: {attempt.message}"
    status = replace(status, attempt=replace(attempt, started_at=instant(now)))
    status = replace(status, bound_at=status.bound_at or instant(now))
    return _failed_or_restarted(status, pod, Disruption.INSTANCE_LOST, message, now)


def _failed_or_restarted(
    status: ClaimStatus, pod: Pod, cause: Disruption, message: str, now: float
) -> ClaimStatus:
    if runs_at_most_once(pod):
        return transitions.disrupted(status, cause, message, now)
    if runs_to_completion(pod):
        # A kubelet counts a container that it has lost track of in the same way.
        return replace(status, restarts=status.restarts + 1, last_exit=Ending(cause, instant(now), message))
    return status
