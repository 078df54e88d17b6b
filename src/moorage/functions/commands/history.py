"""`moorage function rollback` and `delete`."""

import asyncio
from typing import NamedTuple

import msgspec

from moorage.api.v1alpha1.functions import (
    FUNCTIONS,
    VERSIONS,
    Function,
    FunctionSpec,
    FunctionVersion,
    Template,
)
from moorage.errors import InputError, MoorageError, quoted
from moorage.functions.commands import operations
from moorage.functions.controllers.functions import version_name
from moorage.functions.decisions.model_settings import llm_for_version
from moorage.functions.decisions.traffic import TrafficSplit, applied_generation
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, ForbiddenError

_MOST_TRIES = 10


class Rollback(NamedTuple):
    function: Function
    target: FunctionVersion
    others: list[FunctionVersion]


class Deletion(NamedTuple):
    function: Function | None
    """None if it stays."""
    versions: list[FunctionVersion]


async def plan_rollback(client: Client, namespace: str, function: str, version: str) -> Rollback:
    """To the version named, or else to the last one that ran before the current."""
    named, every, owner = await operations.survey(client, namespace, function, version)
    if owner.spec.traffic:
        raise InputError(f"the Function {owner.key} has traffic. Change its weights, or take it away first.")
    if template := owner.spec.template:
        declared = version_name(owner, template)
        earlier = [one for one in every if applied_generation(one) and one.metadata.name != declared]
        earlier.sort(key=applied_generation)
    else:
        by_age = sorted(every, key=operations.age_order)
        deployed = [index for index, one in enumerate(by_age) if one.deployment and not one.deployment.ending]
        earlier = by_age[: max(deployed, default=len(by_age))]
    candidates = named if version else [one for one in earlier if one.status.has_run]
    if not candidates:
        names = ", ".join(one.metadata.name for one in every)
        raise MoorageError(
            f"no earlier version of {quoted(function)} is known to have run. Name one of: {names}"
        )
    target = candidates[-1]
    if target.spec.killed:
        raise MoorageError(f"{target.key} was killed. Lift that first, with moorage function deploy.")
    if template and not applied_generation(target):
        raise InputError(f"{target.key} was not made from the Function's spec. Use moorage function deploy.")
    return Rollback(owner, target, [one for one in every if one.key != target.key])


async def roll_back(client: Client, plan: Rollback, wait_seconds: float) -> None:
    """What serves now goes on until the target has run."""
    if plan.function.spec.template:
        await _declare(client, plan.function, plan.target)
        return
    target = plan.target
    deployed, _ = await operations.deploy(client, target.metadata.namespace, plan.function.id, target.id, {})
    await operations.wait_until_active(client, deployed[-1], wait_seconds)
    await asyncio.gather(*(operations.undeploy(client, one) for one in plan.others if one.deployment))


async def _declare(client: Client, shown: Function, target: FunctionVersion) -> None:
    """Its bounds and limits stay as they are. The models' names belong with the engine's arguments."""
    fields = {name: getattr(target.spec.template, name) for name in Template.__struct_fields__}
    for _ in range(_MOST_TRIES):
        fresh = await client.get(FUNCTIONS, shown.metadata.name, shown.metadata.namespace)
        if fresh is None or (fresh.metadata.uid, fresh.spec) != (shown.metadata.uid, shown.spec):
            break
        llm = llm_for_version(fresh.spec.llm, target.spec.llm)
        spec: FunctionSpec = msgspec.structs.replace(fresh.spec, **fields, llm=llm)
        try:
            await client.replace(FUNCTIONS, msgspec.structs.replace(fresh, spec=spec))
        except ConflictError:
            continue
        return
    raise MoorageError(f"the Function {shown.key} was changed meanwhile. Try again.")


async def plan_deletion(client: Client, namespace: str, function: str, version: str) -> Deletion:
    named, every, owner = await operations.survey(client, namespace, function, version)
    if not version:
        return Deletion(owner, every)
    (one,) = named
    if owner.spec.template and one.metadata.name == owner.status.latest_version:
        raise InputError(
            f"the Function {owner.key} declares this version. Roll it back, or delete all of it."
        )
    if TrafficSplit(owner, every).weights.get(one.metadata.name):
        raise InputError(f"the Function's traffic gives {one.metadata.name} a weight. Take that away first.")
    return Deletion(owner if len(every) == 1 else None, named)


async def delete(client: Client, plan: Deletion) -> None:
    """The Function goes first, or its controller would make the latest version again."""
    if plan.function:
        await client.delete(FUNCTIONS, plan.function)
    for version in plan.versions:
        try:
            await client.delete(VERSIONS, version)
        except ForbiddenError:
            # The role edit may delete only the Function. The garbage collector then deletes what that owned.
            owners = {owner.uid for owner in version.metadata.owner_references}
            if not plan.function or plan.function.metadata.uid not in owners:
                raise
