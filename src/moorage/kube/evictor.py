"""The one way in which Moorage sends a pod away, whether for priority, a quota, a slot, a gang, a drain
or a defrag.
"""

import contextlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import NamedTuple

import structlog

from moorage.api.k8s.pods import DISRUPTION_TARGET, PODS, Pod
from moorage.kube.client import STRATEGIC, Client
from moorage.kube.errors import ConflictError, NotFoundError, StatusError
from moorage.kube.event_recorder import EventRecorder
from moorage.kube.together import each

log = structlog.get_logger()

_MOST_REMEMBERED = 4096


class Cause(NamedTuple):
    """What the Event on the pod says."""

    reason: str
    message: str


class _Answer(Enum):
    ACCEPTED = auto()
    REFUSED = auto()
    OVERTAKEN = auto()
    """The pod is gone or replaced, or another write got in the way.

    If it is still there, it is asked again.
    """


class Evictor:
    def __init__(
        self,
        client: Client,
        recorder: EventRecorder,
        conceal: Callable[[Pod, str], str] = lambda _, message: message,
    ) -> None:
        """`conceal` gives a message as the pod's owner may read it. The log has it in full."""
        self._conceal = conceal
        self.counts: Counter[str] = Counter()
        """Pods sent away, by reason."""
        self._client = client
        self._recorder = recorder
        self._sent_away: OrderedDict[str, None] = OrderedDict()

    def has_sent_away(self, pod: Pod) -> bool:
        """Whether it has been told to leave, which the cache may not show yet."""
        return pod.metadata.uid in self._sent_away

    async def evict(self, pod: Pod, cause: Cause, grace_seconds: int | None = None) -> bool:
        """False if a disruption budget refuses. That this very pod is gone already is no error."""
        if self.has_sent_away(pod):
            return True
        answer = await self._ask(pod, grace_seconds)
        if answer is _Answer.ACCEPTED:
            self._announce(pod, cause)
        return answer is not _Answer.REFUSED

    async def evict_all(
        self, pods: Sequence[Pod], cause: Cause, still_wanted: Callable[[], bool] = lambda: True
    ) -> list[Pod]:
        """Evict none unless a dry run allows each. Returns those that a disruption budget refuses."""

        async def try_it(pod: Pod) -> bool:
            return self.has_sent_away(pod) or await self._ask(pod, None, dry_run=True) is not _Answer.REFUSED

        async def do_it(pod: Pod) -> bool:
            return not still_wanted() or await self.evict(pod, cause)

        # One pod's eviction is its own trial.
        allowed = await each(pods, try_it) if len(pods) > 1 else [True] * len(pods)
        if all(allowed):
            allowed = await each(pods, do_it)
        return [pod for pod, is_allowed in zip(pods, allowed, strict=True) if not is_allowed]

    async def note_cause(self, pod: Pod, cause: Cause) -> None:
        """Put the cause in the condition of an evicted pod, where the Eviction API has put its own words.

        It only informs, so it is left undone if the pod has gone or the write fails.
        """
        if not self.has_sent_away(pod):
            return
        message = self._conceal(pod, cause.message)
        condition = {"type": DISRUPTION_TARGET, "status": "True", "reason": cause.reason, "message": message}
        patch = {"status": {"conditions": [condition]}}
        with contextlib.suppress(StatusError), self._recorder.standing_back():
            await self._client.patch(PODS, pod, patch, subresource="status", content_type=STRATEGIC)

    async def delete(self, pod: Pod, cause: Cause, grace_seconds: int) -> None:
        """Overrule the pod's disruption budget."""
        await self._client.delete(PODS, pod, grace_seconds=grace_seconds)
        self._announce(pod, cause)

    async def _ask(self, pod: Pod, grace_seconds: int | None, *, dry_run: bool = False) -> _Answer:
        meta = pod.metadata
        options: dict[str, object] = {"gracePeriodSeconds": grace_seconds, "preconditions": {"uid": meta.uid}}
        if dry_run:
            options["dryRun"] = ["All"]
        body = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": meta.name},
            "deleteOptions": options,
        }
        try:
            with self._recorder.standing_back():
                path = PODS.path(meta.namespace, meta.name, "eviction")
                await self._client.call("POST", path, body, patient=False)
        except (NotFoundError, ConflictError):
            return _Answer.OVERTAKEN
        except StatusError as error:
            # The answer is 429 for a budget that is used up, and 500 for a pod that is under two.
            if error.code == 429 or (error.code == 500 and "PodDisruptionBudget" in str(error)):
                return _Answer.REFUSED
            raise
        return _Answer.ACCEPTED

    def _announce(self, pod: Pod, cause: Cause) -> None:
        self._sent_away[pod.metadata.uid] = None
        if len(self._sent_away) > _MOST_REMEMBERED:
            self._sent_away.popitem(last=False)
        self.counts[cause.reason] += 1
        self._recorder.event(PODS, pod, cause.reason, self._conceal(pod, cause.message), warning=True)
        log.info("pod evicted", pod=pod.key, reason=cause.reason, why=cause.message)
