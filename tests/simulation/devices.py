"""DRA in a staged world: nodes with the sandbox's drivers, and short ways to ask for devices and see them."""

from moorage.sandbox.dra_drivers import SIMULATE_DRA
from moorage.sandbox.kubelet import SHUTDOWN_SECONDS
from tests.simulation.store import CLAIMS, SLICES
from tests.support import dra
from tests.support.builders import node

GPU = "gpu.nvidia.com"
MIG = "mig.nvidia.com"
HAMI = "hami-core-gpu.project-hami.io"
CHANNEL = "compute-domain-default-channel.nvidia.com"


def dra_node(name, drivers, *, cards=0, model="NVIDIA-A100", memory_mib=40960, labels=None, **options):
    """`cards` are those of a device plugin beside the drivers. They have the same ids."""
    labels = {"nvidia.com/gpu.product": model, "nvidia.com/gpu.memory": str(memory_mib), **(labels or {})}
    return node(name, cards, memory_mib, model, annotations={SIMULATE_DRA: drivers}, labels=labels, **options)


def template(name, class_name=GPU, *expressions, namespace="default", **fields):
    return dra.claim_template(
        name, dra.request("main", class_name, *expressions, **fields), namespace=namespace
    )


def user(name, *templates, claims=(), stops_in=1, urgent=False, annotations=None, **options):
    options |= {"priorityClassName": "urgent"} if urgent else {}
    annotations = {SHUTDOWN_SECONDS: str(stops_in), **(annotations or {})}
    return dra.pod_with_claims(name, *claims, templates=templates, annotations=annotations, **options)


async def start_with(stage, *manifests):
    """Returns the leader, once the drivers of the nodes among these have published their devices."""
    await stage.create(*manifests)
    with_drivers = {
        m["metadata"]["name"] for m in manifests if SIMULATE_DRA in m["metadata"].get("annotations", {})
    }
    slices = stage.world.store.items(SLICES)
    await stage.until(lambda: with_drivers <= {one["spec"].get("nodeName") for one in slices.values()})
    return await stage.start()


def claims_of(stage, name, namespace="default"):
    uid = stage.pod(name, namespace)["metadata"]["uid"]
    stored = stage.world.store.items(CLAIMS).values()
    return [
        claim for claim in stored if any(one["uid"] == uid for one in claim["status"].get("reservedFor", ()))
    ]


def results_of(stage, name, namespace="default"):
    claims = claims_of(stage, name, namespace)
    return [result for claim in claims for result in claim["status"]["allocation"]["devices"]["results"]]


def devices_of(stage, name, namespace="default"):
    return sorted(f"{result['pool']}/{result['device']}" for result in results_of(stage, name, namespace))


def allocated_claims(stage):
    stored = stage.world.store.items(CLAIMS)
    return sorted(key for key, claim in stored.items() if "allocation" in claim["status"])
