"""Functions, deployments and tasks as NVCF's replies show them."""

import shlex
import uuid
from collections.abc import Iterable, Mapping
from typing import Any

from moorage.api import hami
from moorage.api.durations import seconds
from moorage.api.v1alpha1 import functions as api
from moorage.api.v1alpha1.functions import FunctionVersion, Scale
from moorage.api.v1alpha1.instances import InstanceRequest
from moorage.api.v1alpha1.language_models import InferencePath, Llm
from moorage.api.v1alpha1.tasks import Task, TaskPhase
from moorage.functions.decisions.pods import BACKEND
from moorage.functions.gateway.wire import ROUTING_METHODS, Json

_INSTANCE_STATES = {"ACTIVE": "ACTIVE", "DEPLOYING": "STARTING", "DRAINING": "RUNNING", "FAILED": "ERRORED"}


def _iso(text: str) -> str:
    return f"PT{f'{seconds(text):.3f}'.rstrip('0').rstrip('.')}S"


def _present(fields: Mapping[str, Any]) -> Json:
    return {name: value for name, value in fields.items() if value not in (None, "", (), [], {})}


def _container(work: api.FunctionWorkload) -> Json:
    return {
        "containerImage": work.image,
        "containerArgs": shlex.join(work.args),
        "containerEnvironment": [{"key": variable.name, "value": variable.value} for variable in work.env],
        "models": [_artifact(one) for one in work.downloads.models] if work.downloads else [],
        "resources": [_artifact(one) for one in work.downloads.resources] if work.downloads else [],
    }


def _artifact(artifact: api.Artifact) -> Json:
    return {"name": artifact.name, "version": artifact.version, "uri": artifact.uri}


def _models(llm: Llm, downloads: api.Downloads | None) -> list[Json]:
    method = next(name for name, balancing in ROUTING_METHODS.items() if balancing is llm.balancing)
    config = {
        "uris": llm.paths or list(InferencePath),
        "routingMethod": method,
        "tokenRateLimit": llm.token_rate_limit,
    }
    files = {one.name: _artifact(one) for one in downloads.models} if downloads else {}
    return [
        files.get(name.replace("/", "--"), {}) | {"name": name, "llmConfig": _present(config)}
        for name in llm.names
    ]


def _hardware(version: FunctionVersion, scale: Scale) -> Json:
    gpu, cards = scale.gpu or "any", version.spec.template.resources.get(hami.GPU, 0)
    return {
        "gpu": gpu,
        "instanceType": scale.instance_type or f"MOORAGE.GPU.{gpu}_{cards}x",
        "backend": BACKEND,
    }


def function_view(version: FunctionVersion, account: str, records: Iterable[InstanceRequest] = ()) -> Json:
    spec, template = version.spec, version.spec.template
    ids = {"functionId": spec.function_id, "functionVersionId": version.id, "ncaId": account}
    scales, health = dict(enumerate(spec.deployment.scales if spec.deployment else ())), template.health
    instances = [
        ids
        | _hardware(version, scales.get(record.spec.scale_index, Scale()))
        | {
            "instanceId": record.metadata.name,
            "instanceStatus": _INSTANCE_STATES[record.phase],
            "icmsRequestId": record.metadata.uid,
            "location": record.metadata.namespace,
            "instanceCreatedAt": record.metadata.creation_timestamp,
            "instanceUpdatedAt": next(
                (c.last_transition_time for c in record.status.conditions), record.metadata.creation_timestamp
            ),
        }
        for record in records
    ]
    probe = health and {
        "protocol": "gRPC" if health.grpc else "HTTP",
        "uri": health.path,
        "port": health.port or template.inference.port,
        "timeout": _iso(health.timeout),
        "expectedStatusCode": health.expected_status or 200,
    }
    return _present(
        {
            "id": spec.function_id,
            "versionId": version.id,
            "ncaId": account,
            "name": spec.name,
            "status": version.phase,
            "createdAt": version.metadata.creation_timestamp,
            "description": spec.description,
            "functionType": "LLM" if spec.llm else spec.function_type,
            "apiBodyFormat": spec.api_body_format,
            "inferenceUrl": template.inference.path,
            "inferencePort": template.inference.port,
            **_container(template),
            **({"models": _models(spec.llm, template.downloads)} if spec.llm else {}),
            "helmChart": template.chart and template.chart.url,
            "helmChartServiceName": template.chart and template.chart.service_name,
            "healthUri": health.path if health else "/",
            "health": probe,
            "tags": list(dict.fromkeys(spec.tags)),
            "secrets": spec.secret_names,
            "rateLimit": spec.rate_limit,
            "activeInstances": instances,
        }
    )


def scale_id(deployment: api.Deployment, index: int) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_OID, f"{deployment.id}/{index}"))


def scale_view(version: FunctionVersion, deployment: api.Deployment, index: int) -> Json:
    scale = deployment.scales[index]
    return _hardware(version, scale) | _present(
        {
            "gpuSpecificationId": scale_id(deployment, index),
            "minInstances": scale.min,
            "maxInstances": scale.max,
            "maxRequestConcurrency": scale.concurrency,
            "configuration": scale.values,
            "idleTimeout": _iso(scale.idle_timeout),
        }
    )


def deployment_view(version: FunctionVersion, deployment: api.Deployment, account: str) -> Json:
    view = {
        "deploymentId": deployment.id,
        "functionId": version.spec.function_id,
        "functionVersionId": version.id,
        "functionName": version.spec.name,
        "ncaId": account,
        "functionStatus": version.phase,
        "createdAt": deployment.created_at,
        "lastUpdatedAt": deployment.updated_at,
        "deploymentSpecifications": [
            scale_view(version, deployment, i) for i in range(len(deployment.scales))
        ],
    }
    if (failure := version.status.failure) and version.status.deployment_id == deployment.id:
        cause = {"icmsRequestId": failure.request_id, "error": failure.message or "failed"}
        view["healthInfo"] = [_hardware(version, deployment.scales[0]) | cause]
    return view


def task_view(task: Task, account: str) -> Json:
    work, status = task.spec.work, task.status
    return _present(
        {
            "id": task.id,
            "ncaId": account,
            "name": work.name or task.metadata.name,
            "status": status.phase or TaskPhase.QUEUED,
            "createdAt": task.metadata.creation_timestamp,
            **_container(work),
            "gpuSpecification": _present(
                {"gpu": work.gpu, "instanceType": work.instance_type, "backend": BACKEND}
            ),
            "maxRuntimeDuration": work.max_runtime and _iso(work.max_runtime),
            "maxQueuedDuration": _iso(work.max_queued),
            "terminationGracePeriodDuration": _iso(work.grace_period),
            "resultHandlingStrategy": "NONE",
            "percentComplete": 100 if status.phase is TaskPhase.COMPLETED else status.percent_complete,
            "description": task.spec.description,
            "tags": task.spec.tags,
            "exitCode": status.exit_code,
        }
    )
