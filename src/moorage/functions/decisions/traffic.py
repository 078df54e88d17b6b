"""Which of a function's versions take the calls that name none. Pure."""

from collections.abc import Sequence

from moorage.api.meta import GROUP
from moorage.api.v1alpha1.functions import Function, FunctionVersion, Phase, TrafficShare

APPLIED = f"{GROUP}/applied-generation"
"""Annotation on a version made from a spec: the Function's generation that it last took its settings from."""
LATEST = "latest"


def applied_generation(version: FunctionVersion) -> int:
    """0 for a version that was not made from a spec."""
    text = version.metadata.annotations.get(APPLIED, "0")
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 20 else 1


def call_shares(
    function: Function, versions: Sequence[FunctionVersion]
) -> tuple[list[FunctionVersion], list[int] | None]:
    """The versions that get the calls which name none, with their weights, or None for equal shares.

    If none can answer now, they are those that are starting, in whose queues the calls then wait.
    """
    if function.spec.traffic:
        split = TrafficSplit(function, versions)
        able, weights = split.takers()
        versions = (
            split.weighted
            if any(split.weights.values())
            else [v for v in versions if v.metadata.name not in split.weights]
        )
    else:
        able, weights = [version for version in versions if _is_able(version)], None
    if able:
        return able, weights
    starting = [version for version in versions if takes_calls(version)]
    return [version for version in starting if not version.on_trial] or starting, None


def takes_calls(version: FunctionVersion) -> bool:
    """Whether a call may join its queue."""
    return version.phase not in (Phase.INACTIVE, Phase.ERROR)


def _is_able(version: FunctionVersion) -> bool:
    return version.invocable and not version.on_trial


class TrafficSplit:
    """The spec's traffic or, while that names a version that does not exist, the last that was good."""

    def __init__(self, function: Function, versions: Sequence[FunctionVersion], latest: str = "") -> None:
        self._versions, self._latest = versions, latest or function.status.latest_version
        names = {word: v.metadata.name for v in versions for word in (v.metadata.name, v.id)}
        if self._latest or function.spec.template:
            names[LATEST] = self._latest
        written = function.spec.traffic
        self.unknown = [share.version for share in written if share.version not in names]
        self.weights: dict[str, int] = {}
        for share in function.status.traffic if self.unknown else written:
            if name := names.get(share.version, share.version):
                self.weights[name] = self.weights.get(name, 0) + share.weight
        self.weighted = [version for version in versions if self.weights.get(version.metadata.name)]

    def kept(self) -> tuple[TrafficShare, ...]:
        """For the status. It has names only, so that a later `latest` does not move it."""
        weights = self.weights or ({self._latest: 1} if self._latest and not self.unknown else {})
        return tuple(TrafficShare(name, min(weight, 1_000_000)) for name, weight in weights.items())

    def takers(self) -> tuple[list[FunctionVersion], list[int] | None]:
        """With their weights, or None for equal shares."""
        if able := [version for version in self.weighted if _is_able(version)]:
            return able, [self.weights[version.metadata.name] for version in able]
        # Others stand in for a version that is starting, never for one that somebody stopped.
        # The Function's status may reach a gateway before the version that it names.
        unseen = self.weights.get(self._latest) and all(
            v.metadata.name != self._latest for v in self.weighted
        )
        if any(self.weights.values()) and not (unseen or any(map(_on_its_way, self.weighted))):
            return [], None
        return [v for v in self._versions if _is_able(v) and v.metadata.name not in self.weights], None

    @property
    def complaint(self) -> str:
        """Empty unless calls cannot go where the traffic says."""
        if not self.weights or any(version.invocable for version in self.weighted):
            return ""
        if not any(self.weights.values()):
            return "" if self.takers()[0] else "traffic gives no deployed version a weight"
        states = {v.metadata.name: "KILLED" if v.spec.killed else v.phase for v in self.weighted}
        named = (f"{name} ({states.get(name, 'DELETED')})" for name, share in self.weights.items() if share)
        return f"traffic goes only to {', '.join(named)}"


def _on_its_way(version: FunctionVersion) -> bool:
    """The controller deploys a version that was made from a spec as soon as it has a weight."""
    deployed = version.deployment is not None and not version.deployment.ending
    return deployed or (APPLIED in version.metadata.annotations and not version.spec.killed)
