"""HAMi's node lock, with a queue per node.

The kubelet does not tell a device plugin which pod it is admitting, so HAMi's plugin takes the pod that the
lock names. The lock is set before the Binding, and the plugin removes it when it has served that pod.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Callable

import structlog

from moorage import clock
from moorage.api import hami
from moorage.api.k8s.nodes import NODES, Node
from moorage.api.k8s.pods import PODS, Pod
from moorage.errors import InputError, MoorageError
from moorage.kube.errors import ConflictError, KubeError, NotLeadingError
from moorage.runtime.runtime import Runtime

log = structlog.get_logger()

EXPIRY_SECONDS = 300
_LOOK_SECONDS = 1
_PATIENCE_SECONDS = 10


def abandoned(lock: hami.Lock, holder: Pod | None, node: str, now: float, *, ours: bool) -> bool:
    """Whether no plugin will ever act on a lock that the pod now at the head of the queue did not set."""
    if abs(now - lock.since) > EXPIRY_SECONDS:
        return True
    if not lock.holder:
        return False
    if holder is None or holder.ended:
        return True
    if holder.spec.node_name:
        # The kubelet reports a start time only once it has admitted the pod, and so has called the plugin.
        return holder.spec.node_name != node or holder.status.start_time is not None
    return ours


class NodeLocks:
    def __init__(self, runtime: Runtime, is_ours: Callable[[Pod], bool]) -> None:
        """`is_ours` says whether only this process could bind a pod."""
        self._runtime, self._is_ours = runtime, is_ours
        self._queues: dict[str, deque[asyncio.Event]] = {}
        """By node, an event for each pod that waits. The first is set whenever there is news."""
        runtime.nodes.subscribe(self._on_node)

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        if (node := new or old) and (queue := self._queues.get(node.key)):
            queue[0].set()

    @contextlib.asynccontextmanager
    async def held(self, node: str, pod: Pod, settled: asyncio.Event) -> AsyncIterator[None]:
        """Hold the node's lock for a pod, unless `settled` comes first.

        The body must last until the pod's fate is known. The lock is then left to the plugin if the pod was
        bound to the node, and released if not.
        """
        queue, turn = self._queues.setdefault(node, deque()), asyncio.Event()
        queue.append(turn)
        ended = asyncio.create_task(settled.wait())
        ended.add_done_callback(lambda _: turn.set())
        try:
            await self._take(node, pod, turn, settled)
            yield
        finally:
            ended.cancel()
            try:
                task = asyncio.current_task()
                if queue[0] is turn and not (task and task.cancelling()):
                    await self._release_unless_bound(node, pod)
            finally:
                queue.remove(turn)
                if queue:
                    queue[0].set()
                else:
                    del self._queues[node]

    async def _take(self, name: str, pod: Pod, turn: asyncio.Event, settled: asyncio.Event) -> None:
        runtime, queue = self._runtime, self._queues[name]
        while queue[0] is not turn and not settled.is_set():
            await turn.wait()
        complain_at: float | None = clock.now() + _PATIENCE_SECONDS
        while not settled.is_set():
            turn.clear()
            node = runtime.nodes.get(name)
            if node is None:
                raise MoorageError(f"node {name} was removed")
            if await self._is_free(node, pod):
                with contextlib.suppress(ConflictError, NotLeadingError):
                    await self._write(node, hami.encode_lock(hami.Lock(clock.now(), pod.key)))
                    return
            elif complain_at and clock.now() > complain_at:
                complain_at = None
                message = f"Waiting for the device plugin of node {name} to release {hami.LOCK}"
                runtime.recorder.event(PODS, pod, "WaitingForNodeLock", message, warning=True)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    await turn.wait()

    async def _is_free(self, node: Node, pod: Pod) -> bool:
        runtime, text = self._runtime, node.metadata.annotations.get(hami.LOCK)
        if text is None:
            return True
        try:
            lock = hami.decode_lock(text)
        except InputError as error:
            log.warning("node lock is replaced", node=node.key, error=str(error))
            return True
        holder = runtime.pods.get(lock.holder)
        if lock.holder and holder is None:
            namespace, _, name = lock.holder.partition("/")
            holder = await runtime.client.get(PODS, name, namespace)
        ours = lock.holder == pod.key or (holder is not None and self._is_ours(holder))
        return abandoned(lock, holder, node.key, clock.now(), ours=ours)

    async def _release_unless_bound(self, name: str, pod: Pod) -> None:
        runtime = self._runtime
        latest = runtime.pods.get(pod.key)
        if latest and latest.metadata.uid == pod.metadata.uid and latest.spec.node_name == name:
            return
        try:
            node = await runtime.client.get(NODES, name)
            if node and node.metadata.annotations.get(hami.LOCK, "").endswith(
                f",{pod.key.replace('/', ',')}"
            ):
                await self._write(node, None)
        except KubeError as error:
            # The next pod in the queue sees that the lock is abandoned.
            log.warning("node lock cannot be released", node=name, error=str(error))

    async def _write(self, node: Node, lock: str | None) -> None:
        patch = {"metadata": {"annotations": {hami.LOCK: lock}}}
        await self._runtime.client.patch(NODES, node, patch, if_unchanged=True)
