"""NVCT's routes, over Task objects."""

from collections.abc import Sequence

from aiohttp.web import BaseRequest

from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.api_keys import KeyScope
from moorage.api.v1alpha1.tasks import TASKS, Task, TaskSpec
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions.decisions.pods import managed_secret
from moorage.functions.gateway import views, wire
from moorage.functions.gateway.auth import Caller
from moorage.functions.gateway.context import Route, RouteContext, object_name
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.wire import Json


def _page(request: BaseRequest, name: str, rows: Sequence[tuple[str, Json]]) -> Json:
    """A cursor is the sort key of the last row given, so rows that come or go shift no page."""
    text, after = request.query.get("limit", "100"), request.query.get("cursor", "")
    if not (text.isascii() and text.isdecimal() and len(text) < 5 and 1 <= int(text) <= 1000):
        raise InputError("limit must be a whole number from 1 to 1000")
    left, limit = sorted((row for row in rows if row[0] > after), key=lambda row: row[0]), int(text)
    more = {"cursor": left[limit - 1][0]} if len(left) > limit else {}
    return {name: [row for _, row in left[:limit]], "limit": limit, **more}


class TaskRoutes(RouteContext):
    def routes(self) -> list[Route]:
        root = "/v1/nvct/tasks"
        return [
            Route("POST", root, self._create, (KeyScope.LAUNCH_TASK,)),
            Route("GET", root, self._list, (KeyScope.LIST_TASKS,)),
            Route("GET", root + "/{}", self._get, (KeyScope.TASK_DETAILS,)),
            Route("DELETE", root + "/{}", self._delete, (KeyScope.DELETE_TASK,)),
            Route("POST", root + "/{}/cancel", self._cancel, (KeyScope.CANCEL_TASK,)),
            Route("GET", root + "/{}/events", self._events, (KeyScope.LIST_EVENTS,)),
            Route("GET", root + "/{}/results", self._results, (KeyScope.LIST_RESULTS,)),
        ]

    def _sees(self, caller: Caller, task: Task) -> bool:
        return not caller.functions and self.authenticator.owns(caller, task.metadata.namespace)

    def _find(self, caller: Caller, task_id: str) -> Task:
        task = self.state.task_by_uid.one(task_id)
        task = task or self.authenticator.restored(caller, self.state.tasks_by_id.all(task_id))
        if task is None or not self._sees(caller, task):
            raise ProblemError(404, f"there is no task {quoted(task_id)}")
        return task

    def _view(self, task: Task) -> Json:
        return views.task_view(task, self.authenticator.account(task.metadata.namespace))

    async def _create(self, request: BaseRequest, caller: Caller) -> Json:
        namespace, body = self.home(request, caller), await self.body(request, caller, wire.TaskBody)
        meta, work = ObjectMeta(object_name(body.name), namespace), body.work()
        body.gpu_specification.check_place(self.settings.region)
        wire.secrets_file(body.secrets)
        if body.secrets:
            # Named, it is required: the pod cannot start before it exists.
            work.secret_name = managed_secret(meta.name)
        task = await self.client.create(
            TASKS, Task(meta, TaskSpec(work, description=body.description, tags=body.tags))
        )
        try:
            if body.secrets:
                await self.store_secrets(TASKS, task, body.secrets)
        except MoorageError:
            await self.client.delete(TASKS, task)
            raise
        self.state.tasks.record(task)
        return {"task": self._view(task)}

    async def _list(self, request: BaseRequest, caller: Caller) -> Json:
        tasks = [task for task in self.state.tasks.items.values() if self._sees(caller, task)]
        rows = [
            (f"{t.metadata.creation_timestamp:%Y%m%d%H%M%S}{t.metadata.uid}", self._view(t)) for t in tasks
        ]
        return _page(request, "tasks", rows)

    async def _get(self, _: BaseRequest, caller: Caller, task_id: str) -> Json:
        return {"task": self._view(self._find(caller, task_id))}

    async def _delete(self, _: BaseRequest, caller: Caller, task_id: str) -> None:
        await self.client.delete(TASKS, self._find(caller, task_id))

    async def _cancel(self, _: BaseRequest, caller: Caller, task_id: str) -> Json:
        task = self._find(caller, task_id)
        if task.ended:
            raise InputError(f"the task has ended already: {task.status.phase}")
        return {"task": self._view(await self.client.patch(TASKS, task, {"spec": {"canceled": True}}))}

    async def _events(self, request: BaseRequest, caller: Caller, task_id: str) -> Json:
        events = enumerate(self._find(caller, task_id).status.events)
        rows = [(f"{i:04}", {"taskId": task_id, "createdAt": e.at, "message": e.message}) for i, e in events]
        return _page(request, "events", rows)

    async def _results(self, request: BaseRequest, caller: Caller, task_id: str) -> Json:
        status = self._find(caller, task_id).status
        results = [{"name": result.name, "metadata": result.metadata} for result in status.results]
        if status.result and not results:
            results = [{"name": "progress", "metadata": {"text": status.result}}]
        rows = [(f"{index:04}", {"taskId": task_id, **result}) for index, result in enumerate(results)]
        return _page(request, "results", rows)
