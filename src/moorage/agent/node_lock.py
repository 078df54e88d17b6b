"""HAMi's node lock, by which an agent without CDI knows a pod that lacks the injected env.

The scheduler sets the lock to that pod's name and then binds it. The kubelet admits one pod at a time, asks
for its containers in order, and notes each answer in its checkpoint before it asks for the next.
"""

import contextlib
from collections.abc import Sequence

from moorage.agent.checkpoint import DeviceHolder
from moorage.agent.local_pods import LocalPod, grants_by_container
from moorage.api import hami
from moorage.errors import InputError


def unanswered(pod: LocalPod, holders: Sequence[DeviceHolder]) -> list[tuple[hami.Grant, ...]]:
    """The cards of each container that the kubelet has yet to ask about, in the order in which it will."""
    answered = {holder.container for holder in holders if holder.pod_uid == pod.metadata.uid}
    # PreStartContainer refuses a pod whose allocation cannot be read, and says why.
    with contextlib.suppress(InputError):
        return [grants for name, grants in grants_by_container(pod).items() if name not in answered]
    return []
