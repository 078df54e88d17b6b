"""Notes each object's id in an annotation, which a backup keeps although it drops the UID."""

from typing import TypeVar

from moorage.api.meta import Kind
from moorage.api.v1alpha1.functions import Function, FunctionVersion
from moorage.api.v1alpha1.lasting_ids import note_patch
from moorage.api.v1alpha1.tasks import Task
from moorage.kube.cache import Cache
from moorage.kube.client import Client
from moorage.kube.reconciler import Reconciler

T = TypeVar("T", Function, FunctionVersion, Task)


def id_keeper(client: Client, kind: Kind[T], cache: Cache[T]) -> Reconciler:
    async def note(key: str) -> None:
        item = cache.get(key)
        if item is None or item.metadata.deletion_timestamp:
            return
        if patch := note_patch(item, item.id):
            await client.patch(kind, item, patch, if_unchanged=True)

    work = Reconciler(f"{kind.name} id", note, workers=2, kind=kind)
    work.follow(cache)
    return work
