"""Creates the Job, and watches it to its end."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from moorage.api.crd import Manifest
from moorage.api.k8s.jobs import JOBS, Job
from moorage.api.meta import Kind, Object, owned_by
from moorage.errors import MoorageError
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, KubeError
from moorage.kube.informer import Informer
from moorage.launch.attach import DetachedError, attach
from moorage.launch.logs import print_log
from moorage.launch.manifests import CONTAINER, Launch
from moorage.launch.progress import MEMBERS, WARNINGS, Member, Outcome, failure_of, news_of, obstacle_in

_SERVICES = Kind("v1", "Service", "services", Object, namespaced=True)
_SILENCE_SECONDS = 20
_STATUS_LAG_SECONDS = 5


async def create(client: Client, manifests: Sequence[Manifest]) -> Job:
    """The Job owns its Service, so deleting the Job leaves nothing behind."""
    wanted, *services = manifests
    try:
        job = await client.create(JOBS, wanted)
    except ConflictError as error:
        name = wanted["metadata"]["name"]
        raise MoorageError(
            f"job {name} exists already. Give another --name, or: kubectl delete job {name}"
        ) from error
    owner = {"ownerReferences": [msgspec.to_builtins(owned_by(JOBS, job))]}
    try:
        for service in services:
            await client.create(_SERVICES, service | {"metadata": service["metadata"] | owner})
    except KubeError as error:
        await client.delete(JOBS, job)
        raise MoorageError(f"the gang's Service cannot be made, so its Job was deleted: {error}") from error
    return job


class Follower:
    """`write` is given the command's output, and `tell` the news for people."""

    def __init__(
        self,
        client: Client,
        launch: Launch,
        job: Job,
        write: Callable[[bytes], None],
        tell: Callable[[str], None],
    ) -> None:
        self._client = client
        self._launch = launch
        self._job = job
        self._write = write
        self._tell = tell
        meta = job.metadata
        by_name = {"fieldSelector": f"metadata.name={meta.name}"}
        by_owner = {"labelSelector": f"batch.kubernetes.io/controller-uid={meta.uid}"}
        self._jobs = Informer(client, JOBS, namespace=meta.namespace, params=by_name)
        self._pods = Informer(client, MEMBERS, namespace=meta.namespace, params=by_owner)
        self._warnings = Informer(
            client, WARNINGS, namespace=meta.namespace, params={"fieldSelector": "type=Warning"}
        )
        self._seen: dict[str, Member] = {}
        """By UID, in the order in which they last changed. A deleted pod stays, for its exit code."""
        self._outputs: dict[str, asyncio.Task[None]] = {}
        self._told: set[str] = set()
        self._changed = asyncio.Event()

    async def run(self) -> Outcome:
        informers: list[Informer[Any]] = [self._jobs, self._pods, self._warnings]
        self._pods.subscribe(self._remember)
        for informer in informers:
            informer.subscribe(lambda old, new: self._changed.set())
            await informer.load()
        async with asyncio.TaskGroup() as group:
            background = [group.create_task(informer.run()) for informer in informers]
            background.append(group.create_task(self._explain_silence()))
            outcome = await self._until_the_end(group)
            await asyncio.gather(*self._outputs.values())
            for task in background:
                task.cancel()
        return outcome

    async def _until_the_end(self, group: asyncio.TaskGroup) -> Outcome:
        while True:
            self._changed.clear()
            job = self._jobs.get(self._job.key)
            if job is None or job.metadata.uid != self._job.metadata.uid:
                return Outcome(1, "it was deleted")
            if job.finished:
                # The watch of pods may be behind that of the Job.
                await self._pods.catch_up()
            self._tell_news()
            for uid, pod in self._seen.items():
                if pod.has_started and uid not in self._outputs:
                    self._outputs[uid] = group.create_task(self._connect(pod))
            if job.finished:
                return Outcome(0) if job.succeeded else failure_of(self._seen.values())
            await self._changed.wait()

    def _remember(self, old: Member | None, new: Member | None) -> None:
        if new is not None:
            self._seen.pop(new.metadata.uid, None)
            self._seen[new.metadata.uid] = new

    def _tell_news(self) -> None:
        ours = {self._job.metadata.uid, *self._seen}
        events = [event for event in self._warnings.items.values() if event.involved_object.uid in ours]
        for news in (*map(obstacle_in, events), *map(news_of, self._seen.values())):
            self._tell_once(news)

    def _tell_once(self, news: str) -> None:
        if news and news not in self._told:
            self._told.add(news)
            self._tell(news)

    async def _explain_silence(self) -> None:
        await asyncio.sleep(_SILENCE_SECONDS)
        if not self._told and self._seen:
            self._tell("Waiting: no scheduler has looked at it yet. Is Moorage's controller running?")
        elif not self._told:
            self._tell("Waiting: the Job has no pod yet. A queue such as Kueue's may have suspended it.")

    def _is_running(self, pod: Member) -> bool:
        latest = self._pods.get(pod.key)
        return bool(latest and latest.container.state.running and latest.status.phase == "Running")

    async def _connect(self, pod: Member) -> None:
        takes_input = self._launch.stdin and self._is_running(pod) and pod.container.container_id
        if not takes_input:
            await self._print_log(pod)
        elif self._launch.tty:
            await self._open_terminal(pod)
        else:
            # Attaching misses what was printed before, and the log does not.
            async with asyncio.TaskGroup() as group:
                group.create_task(self._print_log(pod))
                await self._attach(pod, write=lambda _: None)

    async def _print_log(self, pod: Member) -> None:
        await print_log(
            self._client,
            pod,
            is_running=lambda: self._is_running(pod),
            write=self._write,
            tell=self._tell_once,
        )

    async def _open_terminal(self, pod: Member) -> None:
        self._tell("If you see no prompt, press Enter.")
        path = MEMBERS.path(pod.metadata.namespace, pod.metadata.name, "log")
        # If the log cannot be read, attaching fails too, and says why.
        with contextlib.suppress(KubeError):
            self._write(await self._client.call("GET", path, params={"container": CONTAINER}))
        await self._attach(pod, write=self._write)

    async def _attach(self, pod: Member, write: Callable[[bytes], None]) -> None:
        try:
            await attach(self._client, pod, terminal=self._launch.tty, write=write)
        except DetachedError:
            # A short command may have ended before its pod says so.
            await asyncio.sleep(_STATUS_LAG_SECONDS)
            if self._is_running(pod):
                raise
