"""The pods that wait, by namespace, so that a team's figures cost nothing for other teams' pods."""

import heapq
import itertools
import math
from collections.abc import Iterable

from moorage.api.fields import seconds
from moorage.api.k8s.pods import Pod
from moorage.containment import Listeners
from moorage.runtime.runtime import Runtime

_SPARE_ENTRIES = 16


class _Namespace:
    def __init__(self) -> None:
        self.pods: dict[str, Pod] = {}
        """By UID."""
        self.version = 0
        self._by_age: list[tuple[float, str]] = []
        """A heap, which may still hold pods that have gone."""

    def put(self, pod: Pod) -> None:
        uid = pod.metadata.uid
        if uid not in self.pods:
            heapq.heappush(self._by_age, (created_at(pod), uid))
        self.pods[uid] = pod

    def remove(self, uid: str) -> None:
        del self.pods[uid]
        if len(self._by_age) > 2 * len(self.pods) + _SPARE_ENTRIES:
            self._by_age = sorted(entry for entry in self._by_age if entry[1] in self.pods)

    def oldest(self) -> float:
        while self._by_age[0][1] not in self.pods:
            heapq.heappop(self._by_age)
        return self._by_age[0][0]


class WaitingIndex:
    def __init__(self, runtime: Runtime) -> None:
        self.listeners = Listeners[[Pod]]()
        """Told of a pod that has begun or ceased to wait. One that has started has its node."""
        self._unbound = runtime.unbound
        self._namespaces: dict[str, _Namespace] = {}
        self._versions = itertools.count(1)
        runtime.pods.subscribe(self._on_pod)

    @property
    def namespaces(self) -> list[str]:
        return list(self._namespaces)

    def version(self, namespace: str) -> int:
        """It differs after any change to one of the namespace's waiting pods."""
        return self._namespaces[namespace].version if namespace in self._namespaces else 0

    def pods(self, namespaces: Iterable[str]) -> list[Pod]:
        return [pod for one in self._among(namespaces) for pod in one.pods.values()]

    def count(self, namespaces: Iterable[str]) -> int:
        return sum(len(one.pods) for one in self._among(namespaces))

    def oldest(self, namespaces: Iterable[str]) -> float:
        """When the pod that has waited longest was created. Infinite if none waits."""
        return min((one.oldest() for one in self._among(namespaces)), default=math.inf)

    def _among(self, namespaces: Iterable[str]) -> list[_Namespace]:
        return [self._namespaces[name] for name in namespaces if name in self._namespaces]

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        is_same_pod = old is not None and new is not None and old.metadata.uid == new.metadata.uid
        if old and not is_same_pod:
            self._remove(old)
        if new and new.metadata.uid in self._unbound:
            self._put(new)
        elif new:
            self._remove(new)

    def _put(self, pod: Pod) -> None:
        name = pod.metadata.namespace
        if name not in self._namespaces:
            self._namespaces[name] = _Namespace()
        is_new = pod.metadata.uid not in self._namespaces[name].pods
        self._namespaces[name].put(pod)
        self._namespaces[name].version = next(self._versions)
        if is_new:
            self.listeners.notify(pod)

    def _remove(self, pod: Pod) -> None:
        namespace = self._namespaces.get(pod.metadata.namespace)
        if namespace and pod.metadata.uid in namespace.pods:
            namespace.remove(pod.metadata.uid)
            namespace.version = next(self._versions)
            if not namespace.pods:
                del self._namespaces[pod.metadata.namespace]
            self.listeners.notify(pod)


def created_at(pod: Pod) -> float:
    return seconds(pod.metadata.creation_timestamp, 0)
