"""Which of a node's pods must go before it is interrupted."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage.api import hami
from moorage.api.fields import seconds
from moorage.api.k8s.nodes import CORDON
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.selectors import Selector, matches
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.api.v1alpha1.rollouts import DrainOptions
from moorage.api.v1alpha1.routing import HANDOVER, SHARED_MEMORY_VOLUME
from moorage.disruption.host_jobs import STAGE_LABEL

_MIRROR = "kubernetes.io/config.mirror"


class DrainRules(NamedTuple):
    options: DrainOptions = DrainOptions()
    protected: Selector = ()
    cordoned_at: float = math.inf
    spares_node_pods: bool = True
    """DaemonSets' and `kube-system`'s pods stay on a node, but cannot stay on a card that has failed."""


@dataclass
class Drain:
    protected: list[Pod] = field(default_factory=list)
    """These are waited for without limit, and until they have ended nothing is evicted."""
    evict: list[Pod] = field(default_factory=list)
    staying: dict[str, str] = field(default_factory=dict)
    """Pods that are not to be evicted and not yet gone, with why."""
    next_handover: float = math.inf
    """How far into the drain the next pod runs out of time to be replaced."""

    @property
    def done(self) -> bool:
        return not (self.protected or self.evict or self.staying)

    def remaining(self, refusals: Mapping[str, str]) -> str:
        """What a drain that is not done waits for. `refusals` says why pods' evictions were refused."""
        if self.protected:
            return f"the protected pod {self.protected[0].key} to end"
        reasons = {pod.key: refusals.get(pod.key, "it is being evicted") for pod in self.evict} | self.staying
        key = next((key for key in reasons if key in refusals), next(iter(reasons)))
        others = f", and {len(reasons) - 1} more" if len(reasons) > 1 else ""
        return f"pod {key} to go ({reasons[key]}){others}"


def handover_seconds(pod: Pod) -> int:
    text = pod.metadata.annotations.get(HANDOVER, "")
    return int(text) if re.fullmatch("[0-9]{1,9}", text) else 0


def drain_of(rules: DrainRules, pods: Iterable[Pod], waited: float = math.inf) -> Drain:
    """`waited` is how many seconds the drain has lasted."""
    drain, options = Drain(), rules.options
    for pod in sorted(pods, key=lambda pod: pod.key):
        meta = pod.metadata
        owner = next((owner.kind for owner in meta.owner_references if owner.controller), None)
        if pod.ended:
            continue
        if rules.protected and matches(rules.protected, meta.labels):
            drain.protected.append(pod)
        elif rules.spares_node_pods and _belongs_to_the_node(pod):
            continue
        elif rules.spares_node_pods and owner == "DaemonSet":
            if not options.ignore_daemon_sets:
                drain.staying[pod.key] = "a DaemonSet owns it, and drain.ignoreDaemonSets is false"
        elif _has_come_back(pod, rules.cordoned_at):
            continue
        elif pod.terminating or not pod.spec.node_name:
            drain.staying[pod.key] = "it is shutting down" if pod.terminating else "it is being bound"
        elif waited < (allowed := handover_seconds(pod)):
            drain.staying[pod.key] = "its owner is replacing it first"
            drain.next_handover = min(drain.next_handover, allowed)
        elif owner is None and not options.force:
            drain.staying[pod.key] = "nothing owns it, and drain.force is false"
        elif not options.delete_empty_dir_data and _has_local_data(pod):
            drain.staying[pod.key] = "it has an emptyDir, and drain.deleteEmptyDirData is false"
        else:
            drain.evict.append(pod)
    return drain


def _has_local_data(pod: Pod) -> bool:
    return any(v.empty_dir is not None and v.name != SHARED_MEMORY_VOLUME for v in pod.spec.volumes)


def _belongs_to_the_node(pod: Pod) -> bool:
    meta = pod.metadata
    is_host_job = meta.namespace == SYSTEM_NAMESPACE and STAGE_LABEL in meta.labels
    return is_host_job or meta.namespace == "kube-system" or _MIRROR in meta.annotations


def _has_come_back(pod: Pod, cordoned_at: float) -> bool:
    """Evicting pods that are placed despite the cordon would never end. The ledger keeps GPU pods off."""
    tolerates_cordon = any(toleration.tolerates(CORDON) for toleration in pod.spec.tolerations)
    wants_cards = any(name in hami.RESOURCES for c in pod.all_containers for name in c.resources.limits)
    return tolerates_cordon and not wants_cards and seconds(pod.metadata.creation_timestamp, 0) > cordoned_at
