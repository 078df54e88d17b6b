"""Finding faults by their name or their node's, and clearing them."""

import re

from moorage.api.v1alpha1.faults import FAULTS, Fault, FaultPhase, FaultSource
from moorage.errors import MoorageError, quoted
from moorage.kube.client import Client

_MOST_SUGGESTED = 5


async def list_faults(client: Client, *, with_released: bool) -> list[Fault]:
    """The oldest first."""
    faults = [fault for fault in await client.list(FAULTS) if with_released or fault.is_open]
    return sorted(faults, key=lambda fault: (fault.created_at, fault.key))


async def find_faults(client: Client, names: list[str]) -> list[Fault]:
    """A node's name stands for its open faults."""
    faults = await list_faults(client, with_released=True)
    still_open = [fault for fault in faults if fault.is_open]
    found: dict[str, Fault] = {}
    for name in names:
        named = [fault for fault in faults if fault.key == re.sub(r"^faults?(\.moorage\.dev)?/", "", name)]
        named = named or [
            fault for fault in still_open if name and fault.spec.node == name.removeprefix("node/")
        ]
        if not named:
            known = ", ".join(fault.key for fault in still_open[:_MOST_SUGGESTED]) or "none"
            raise MoorageError(
                f"{quoted(name)} is neither a fault nor a node with an open one. Open: {known}."
            )
        found |= {fault.key: fault for fault in named}
    return list(found.values())


def effect_of_clearing(fault: Fault) -> str:
    spec = fault.spec
    if not spec.node:
        return "evictions and repairs go on, for every open fault"
    subject = f"{spec.signal.card} of node {spec.node}" if spec.signal.card else f"node {spec.node}"
    if fault.status.phase in (FaultPhase.RESETTING, FaultPhase.REBOOTING):
        return f"{subject} is released, without validation, once it is no longer {fault.status.phase}"
    returns = spec.source in (FaultSource.AGENT, FaultSource.REGISTRATION)
    return f"{subject} is released" + (", and gets a new fault if it still shows this" if returns else "")


async def clear_fault(client: Client, fault: Fault) -> None:
    await client.patch(FAULTS, fault, {"spec": {"cleared": True}})
