"""Finds whose work a pod is: its creator's or, if a controller made it, its owner's, and so on upwards."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase
from urllib.parse import quote

from moorage.api.fields import seconds
from moorage.api.k8s.jobs import JOBS, Job
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.meta import Kind, Object, OwnerReference
from moorage.api.v1alpha1.creators import POLICY, read_creator
from moorage.history.decisions.records import storable
from moorage.kube.cache import Cache
from moorage.kube.client import Client
from moorage.kube.discovery import Discovery
from moorage.kube.errors import KubeError, UnreachableError, is_verdict
from moorage.runtime.manifest_builders import ADMISSION

POLICY_BINDINGS = Kind(
    f"{ADMISSION}/v1", "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings", Object
)
_MOST_OWNERS = 8


class Users:
    def __init__(
        self, client: Client, controllers: Sequence[str], jobs: Cache[Job], bindings: Cache[Object]
    ) -> None:
        self._client = client
        self._controllers = controllers
        self._jobs = jobs
        self._bindings = bindings
        self._discovery = Discovery(client)
        self._owners: dict[tuple[str, str], Object | None] = {}
        self._failures: dict[tuple[str, str], KubeError] = {}
        self._outage: KubeError | None = None
        self._gone_jobs: dict[tuple[str, str], Object | None] = {}
        self._is_controller: dict[str, bool] = {}

    def begin_pass(self) -> None:
        """An owner passes to whoever changes its containers, so what is known of it lasts for one pass."""
        self._owners = self._gone_jobs
        self._gone_jobs = {}
        self._failures.clear()
        self._outage = None
        self._is_controller.clear()

    def remember_job(self, job: Job) -> None:
        """One that is deleted as soon as it ends may be gone before its pods are looked at."""
        key = (job.metadata.namespace, job.metadata.uid)
        self._owners[key] = self._gone_jobs[key] = job

    async def of(self, pod: Pod) -> str | None:
        """Empty if it cannot be known, and None if the API server did not answer."""
        try:
            return storable(await self._climb(pod))
        except KubeError:
            return None

    async def _climb(self, pod: Pod) -> str:
        item: Object = pod
        kind = PODS.name
        for _ in range(_MOST_OWNERS):
            creator = read_creator(kind, item.metadata.annotations)
            if not creator.user or not self._was_guarded(item):
                return ""
            if not (creator.owner_uid and self._acts_for_others(creator.user)):
                return creator.user
            owners = (one for one in item.metadata.owner_references if one.uid == creator.owner_uid)
            reference = next(owners, None)
            owner = await self._owner(pod.metadata.namespace, reference) if reference else None
            if reference is None or owner is None:
                return ""
            item, kind = owner, reference.kind
        return ""

    def _was_guarded(self, item: Object) -> bool:
        """Before the policy was there, anybody could write the annotation."""
        binding = self._bindings.get(POLICY)
        guarded_since = seconds(binding.metadata.creation_timestamp) if binding else math.inf
        return seconds(item.metadata.creation_timestamp, 0) > guarded_since

    def _acts_for_others(self, user: str) -> bool:
        if user not in self._is_controller:
            self._is_controller[user] = any(fnmatchcase(user, pattern) for pattern in self._controllers)
        return self._is_controller[user]

    async def _owner(self, namespace: str, reference: OwnerReference) -> Object | None:
        key = (namespace, reference.uid)
        if key not in self._owners:
            found = await self._fetch(namespace, reference)
            self._owners[key] = found if found and found.metadata.uid == reference.uid else None
        return self._owners[key]

    async def _fetch(self, namespace: str, reference: OwnerReference) -> Object | None:
        job = self._jobs.get(f"{namespace}/{reference.name}") if reference.kind == JOBS.name else None
        if job and job.metadata.uid == reference.uid:
            return job
        # Each try could take a whole timeout.
        if failure := self._outage or self._failures.get((namespace, reference.uid)):
            raise KubeError(str(failure))
        try:
            kind = await self._discovery.kind(reference.api_version, reference.kind)
            return await self._client.get(kind, quote(reference.name, safe=""), namespace)
        except KubeError as error:
            if is_verdict(error):
                return None
            self._failures[namespace, reference.uid] = error
            if isinstance(error, UnreachableError):
                self._outage = error
            raise
