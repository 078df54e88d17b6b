"""The output of stage Jobs."""

from collections.abc import AsyncIterator

from moorage.api.k8s.nodes import NODES
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.meta import SYSTEM_NAMESPACE, revision
from moorage.disruption.host_jobs import STAGE_LABEL
from moorage.errors import MoorageError
from moorage.kube.client import Client
from moorage.kube.errors import StatusError
from moorage.maintenance.decisions.stage_jobs import PACKAGE_LABEL, ROLLOUT_LABEL, STAGE_JOBS


class NoLogError(MoorageError):
    """A node did not give its log. The other nodes may."""


async def latest_pods(client: Client, rollout: str, package: str | None, stage: str | None) -> list[Pod]:
    """For each node and package, the newest pod of a Job that still exists. Pods are matched by its UID."""
    params = {"labelSelector": f"{ROLLOUT_LABEL}={rollout}"}
    jobs = {job.metadata.uid for job in await client.list(STAGE_JOBS, SYSTEM_NAMESPACE, params)}
    pods = await client.list(PODS, SYSTEM_NAMESPACE, params)
    latest = {}
    for pod in sorted(pods, key=lambda p: (p.metadata.creation_timestamp, revision(p))):
        meta = pod.metadata
        wanted = package in (None, meta.annotations.get(PACKAGE_LABEL)) and stage in (
            None,
            meta.labels.get(STAGE_LABEL),
        )
        if wanted and any(owner.uid in jobs for owner in meta.owner_references):
            latest[pod.spec.node_name, meta.annotations.get(PACKAGE_LABEL, "")] = pod
    return [latest[key] for key in sorted(latest)]


async def pod_lines(client: Client, pod: Pod, *, follow: bool, tail: int | None) -> AsyncIterator[str]:
    meta = pod.metadata
    options = {"follow": str(follow).lower()} | ({} if tail is None else {"tailLines": str(tail)})
    for container in pod.spec.init_containers:
        prefix = f"{pod.spec.node_name} {meta.annotations.get(PACKAGE_LABEL)} {container.name}: "
        path, params = PODS.path(meta.namespace, meta.name, "log"), options | {"container": container.name}
        try:
            async with client.stream(path, params, None if follow else 60) as lines:
                async for line in lines:
                    yield prefix + line.decode(errors="replace").rstrip().expandtabs()
        except StatusError as error:
            if error.code in (401, 403):
                raise
            why, name = str(error).partition(": ")[2], pod.spec.node_name
            if error.code != 400:
                node = await client.get(NODES, name)
                if node and node.simulated:
                    why = "it is simulated, so no container has run there"
                raise NoLogError(f"no log can be read from node {name}: {why}") from error
            # It has not started, so neither have those after it.
            yield f"{prefix}no output: {why}"
            return
