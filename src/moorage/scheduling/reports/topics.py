"""The Queries that the scheduler answers: `queue` and `explain`."""

from typing import Annotated, Any

import msgspec

from moorage.runtime.audience import Audience
from moorage.runtime.explanations import Explanation, explain_now
from moorage.runtime.runtime import Runtime
from moorage.scheduling.decisions.workloads import find_pod
from moorage.scheduling.reports.queue import queue_view
from moorage.scheduling.reports.queue_view import MOST_ROWS, QueueView

_MOST_GROUPS = 50


class _QueueArguments(msgspec.Struct, forbid_unknown_fields=True):
    limit: Annotated[int, msgspec.Meta(ge=1, le=MOST_ROWS)] = MOST_ROWS


class _ExplainArguments(msgspec.Struct, forbid_unknown_fields=True):
    pod: str
    namespace: str


async def answer_queue(runtime: Runtime, audience: Audience, arguments: dict[str, Any]) -> QueueView:
    asked = msgspec.convert(arguments, _QueueArguments)
    return await runtime.background.run(queue_view(runtime, audience, asked.limit))


async def answer_explain(runtime: Runtime, audience: Audience, arguments: dict[str, Any]) -> Explanation:
    asked = msgspec.convert(arguments, _ExplainArguments)
    # It looks only among these, so that not even its hints tell of others' pods.
    visible = {key: pod for key, pod in runtime.pods.items.items() if audience.sees(pod.metadata.namespace)}
    explanation = await explain_now(runtime, find_pod(visible, asked.pod, asked.namespace), audience)
    explanation.refused = explanation.refused[:_MOST_GROUPS]
    return explanation
