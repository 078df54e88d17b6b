"""How long pods wait for a cloud: for an offer, for the provider's answer, and for their container."""

from prometheus_client import CollectorRegistry, Counter, Histogram

from moorage.api.v1alpha1.node_claims import NodeClaim
from moorage.api.v1alpha1.pools import Scope

_BUCKETS = (0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 900, 1800, 3600)
_OFFER = ("provider", "capacity_type")


class Timings:
    def __init__(self, registry: CollectorRegistry) -> None:
        def histogram(name: str, text: str, labels: tuple[str, ...]) -> Histogram:
            full_name = f"moorage_burst_{name}_duration_seconds"
            return Histogram(full_name, text, labels, registry=registry, buckets=_BUCKETS)

        self._wait = histogram("placement_wait", "From a claim's creation to its first request.", ("pool",))
        self._provision = histogram("provision", "A provider's create call.", (*_OFFER, "result"))
        self._ready = histogram("instance_ready", "From a request to the container's start.", _OFFER)
        self._disruptions = Counter(
            "moorage_burst_disruptions",
            "Pods whose instance was lost.",
            ("pool", "reason"),
            registry=registry,
        )

    def note_create(self, offer: Scope, result: str, seconds: float) -> None:
        self._provision.labels(offer.provider, offer.capacity_type, result).observe(seconds)

    def note_change(self, old: NodeClaim, new: NodeClaim) -> None:
        before, attempt, ending = old.status.attempt, new.status.attempt, new.status.ending
        if ending and ending.disruption and not old.status.ending:
            self._disruptions.labels(new.spec.pool_ref, ending.disruption).inc()
        if attempt is None:
            return
        if not old.status.attempts and (created := new.metadata.creation_timestamp):
            self._wait.labels(new.spec.pool_ref).observe((attempt.requested_at - created).total_seconds())
        if attempt.started_at and not (before and before.started_at):
            seconds = (attempt.started_at - attempt.requested_at).total_seconds()
            self._ready.labels(attempt.offer.provider, attempt.offer.capacity_type).observe(seconds)
