"""DRA: that one scheduler owns each pool, and that its devices can be handed out."""

from collections.abc import Iterator

from moorage.api import hami
from moorage.api.k8s.pods import Pod
from moorage.api.k8s.resource_claims import claim_keys
from moorage.doctor.checks.pods import is_seen
from moorage.doctor.findings import Check, Diagnosis, blocker, warning
from moorage.doctor.observed import Observed
from moorage.ledger.hosts import Handover
from moorage.placement.sources.card_requests import pod_vendors
from moorage.placement.sources.gpu_drivers import HAMI_DRIVER

_ONE_OWNER = (
    "let the webhook take those pods over, set their schedulerName, or give that scheduler nodes of its own: "
    "see docs/guides/dra.md"
)


def check(observed: Observed) -> Iterator[Diagnosis]:
    if not observed.scheduling.enabled:
        return
    yield from _owners(observed)
    for pool in observed.pools.values():
        if pool.problem:
            fix = "if that lasts, check its driver"
            yield warning(Check.DEVICES, f"pool {pool.key}", f"it gives out nothing: it {pool.problem}", fix)
    yield from _nodes(observed)


def _owners(observed: Observed) -> Iterator[Diagnosis]:
    """The API server does not check that two claims hold different devices."""
    ours: set[str] = set()
    of_others: dict[str, set[str]] = {}
    for pod in observed.device_users:
        claims = filter(None, map(observed.claims.get, claim_keys(pod)))
        results = (result for claim in claims for result in claim.results if not result.admin_access)
        for key in {result.pool_key for result in results}:
            if _goes_to_moorage(observed, pod):
                ours.add(key)
            else:
                of_others.setdefault(key, set()).add(pod.spec.scheduler_name)
    for key, schedulers in sorted(of_others.items()):
        others = " and ".join(sorted(schedulers))
        pool = observed.pools.get(key)
        if key in ours:
            problem = f"both Moorage and {others} allocate from it, and could give out one device twice"
            yield blocker(Check.DEVICES, f"pool {key}", problem, _ONE_OWNER)
        elif pool and pool.has_cards:
            problem = f"{others} allocates its GPUs, and so will Moorage for any pod that may use the node"
            yield warning(Check.DEVICES, f"pool {key}", problem, _ONE_OWNER)


def _goes_to_moorage(observed: Observed, pod: Pod) -> bool:
    """Whether a pod like it would, if it were made now."""
    settings = observed.scheduling
    webhook = settings.webhook
    if pod.spec.scheduler_name in settings.scheduler_names:
        return True
    is_wanted = bool(pod_vendors(pod)) or (webhook.take_over_claims and bool(claim_keys(pod)))
    is_offered = webhook.enabled and is_seen(observed, pod.metadata.namespace, pod.metadata.labels)
    return is_wanted and is_offered and pod.spec.scheduler_name in webhook.take_over


def _nodes(observed: Observed) -> Iterator[Diagnosis]:
    serves_limits = any(
        one.spec.extended_resource_name == hami.GPU or one.key == HAMI_DRIVER
        for one in observed.device_classes
    )
    for name, host in observed.hosts.items():
        has_dra_cards = any(pool.has_cards for pool in host.pools)
        if host.counted and has_dra_cards:
            problem = "NVIDIA's device plugin and a DRA driver both hand out its cards, each unaware of it"
            yield warning(Check.DEVICES, f"node {name}", problem, "run only one of them on a node")
        if host.handover is Handover.DRA and not serves_limits:
            problem = f"only a DRA driver has its cards, so pods that ask for {hami.GPU} cannot use it"
            fix = f"with the gate DRAExtendedResource on, give the class extendedResourceName: {hami.GPU}"
            yield warning(Check.DEVICES, f"node {name}", problem, fix)
