"""Finds the pod that `moorage explain` is asked about, by its own name or by that of any owner."""

from collections.abc import Iterator, Mapping

from moorage.api.k8s.pods import Pod
from moorage.api.operators.gangs import gang_key
from moorage.api.operators.owners import JOB_SET, KUBEFLOW, LWS, RAY
from moorage.errors import MoorageError

_MOST_SUGGESTED = 3
_SHORT_NAMES = {
    "po": "pod",
    "deploy": "deployment",
    "sts": "statefulset",
    "lws": "leaderworkerset",
    "pg": "podgroup",
}
_NAMED_BY_LABEL = {
    "jobset": f"{JOB_SET}jobset-name",
    "trainjob": f"{JOB_SET}jobset-name",
    "leaderworkerset": f"{LWS}name",
    "mpijob": f"{KUBEFLOW}job-name",
    "raycluster": f"{RAY}cluster",
}
_USUAL_KINDS = {*_SHORT_NAMES.values(), *_NAMED_BY_LABEL, "job", "replicaset", "pytorchjob", "tfjob"}


def find_pod(pods: Mapping[str, Pod], wanted: str, namespace: str) -> Pod:
    """`wanted` is NAME, NAMESPACE/NAME, KIND/NAME or NAMESPACE/KIND/NAME. Of several, one that waits wins."""
    *before, name = wanted.split("/")
    if exact := pods.get(wanted if before else f"{namespace}/{name}"):
        return exact
    # A single word before the name may be either.
    readings = (
        [(before[0], before[-1])]
        if len(before) > 1
        else [(namespace, "".join(before)), ("".join(before), "")]
    )
    for its_namespace, kind in readings:
        found = [
            pod
            for pod in pods.values()
            if pod.metadata.namespace == its_namespace and _is_of(pod, kind, name)
        ]
        if found:
            return min(
                found, key=lambda pod: (not pod.unbound, pod.ended, not pod.status.conditions, pod.key)
            )

    elsewhere = [key for key, pod in pods.items() if pod.metadata.name == name][:_MOST_SUGGESTED]
    is_pod = not before or (len(before) == 1 and _kind(before[0]) == "pod")
    what = f"{namespace}/{name}" if is_pod else wanted
    hint = "" if is_pod else ", nor an owner of that name that has pods"
    if before and not is_pod and _kind(before[-1]) in _USUAL_KINDS:
        owner = f"{before[-1]}/{name} -n {readings[0][0]}"
        hint += f". If a quota or a policy refuses its pods, this says so: kubectl describe {owner}"
    if elsewhere:
        hint = f". Try {' or '.join(elsewhere)}."
    raise MoorageError(f"there is no pod {what}{hint}")


def namespace_in(wanted: str) -> str:
    """The namespace that `wanted` names, or "". A single word before the name is one unless it is a kind."""
    *before, _ = wanted.split("/")
    if not before or (len(before) == 1 and _kind(before[0]) in _USUAL_KINDS):
        return ""
    return before[0]


def _kind(written: str) -> str:
    """As kubectl takes it: in any case, short or plural, and with or without its group."""
    word = written.partition(".")[0].lower()
    return _SHORT_NAMES.get(word, word).removesuffix("s")


def _is_of(pod: Pod, written_kind: str, name: str) -> bool:
    kind = _kind(written_kind)
    return any(own_name == name and kind in ("", own_kind) for own_kind, own_name in _owners(pod))


def _owners(pod: Pod) -> Iterator[tuple[str, str]]:
    """Kinds and names, as far as the pod shows them."""
    meta = pod.metadata
    yield "pod", meta.name
    yield "podgroup", gang_key(pod).partition("/")[2]
    for kind, label in _NAMED_BY_LABEL.items():
        if label in meta.labels:
            yield kind, meta.labels[label]
    for owner in meta.owner_references:
        yield _kind(owner.kind), owner.name
        if owner.kind == "ReplicaSet":
            yield "deployment", owner.name.removesuffix(f"-{meta.labels.get('pod-template-hash')}")
