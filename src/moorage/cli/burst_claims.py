"""`moorage burst list` and `get`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from moorage import clock
from moorage.cli.completion import names_of
from moorage.cli.options import (
    AllNamespaces,
    Context,
    Format,
    Kubeconfig,
    Namespace,
    Output,
    kind_and_name,
    with_cluster,
)
from moorage.cli.output import print_columns, print_result, print_table, say
from moorage.errors import MoorageError, quoted

if TYPE_CHECKING:
    from moorage.api.v1alpha1.node_claims import Attempt, NodeClaim
    from moorage.api.v1alpha1.pools import NodePool
    from moorage.kube.client import Client

PoolFilter = Annotated[
    str | None, typer.Option("--pool", help="Only this NodePool.", autocompletion=names_of("nodepools"))
]
_COLUMNS = {
    "POD": "pod",
    "POOL": "pool",
    "PHASE": "phase",
    "REASON": "reason",
    "PROVIDER": "provider",
    "REGION": "region",
    "ACCELERATOR": "accelerator",
    "USD/H": "hourlyUSD",
    "USD": "costUSD",
    "INSTANCE": "instanceID",
    "CLAIM": "claim",
    "FLEET": "fleetHasRoom",
    "MESSAGE": "message",
}


async def pools_named(client: "Client", name: str | None) -> "list[NodePool]":
    from moorage.api.v1alpha1.pools import NODE_POOLS

    pools = await client.list(NODE_POOLS)
    if name and all(pool.key != name for pool in pools):
        known = f" Use one of: {', '.join(pool.key for pool in pools)}." if pools else ""
        raise MoorageError(f"there is no NodePool {quoted(name)}.{known}")
    return [pool for pool in pools if name in (None, pool.key)]


def list_claims(
    pool: PoolFilter = None,
    namespace: Annotated[str, typer.Option("--namespace", "-n", help="Default: all namespaces.")] = "",
    all_namespaces: AllNamespaces = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Show each pod's claim, with its price and its cost so far."""
    from moorage.api.v1alpha1.node_claims import NODE_CLAIMS

    claims = [
        claim
        for claim in with_cluster(kubeconfig, context, lambda client: client.list(NODE_CLAIMS))
        if pool in (None, claim.spec.pool_ref)
        if all_namespaces or namespace in ("", claim.spec.pod_ref.namespace)
    ]
    if pool and not claims:
        # A mistyped name must not read as a pool that rents nothing.
        with_cluster(kubeconfig, context, lambda client: pools_named(client, pool))
    claims.sort(key=lambda claim: claim.spec.pod_ref.key)
    print_result(output, [_fields(claim) for claim in claims], lambda _: print_claims(claims, output))


def get(
    name: Annotated[str, typer.Argument(metavar="POD", help="Its name, NAMESPACE/NAME, or nodeclaim/NAME.")],
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Show a pod's latest claim, with each attempt and each offer that was skipped."""
    from moorage.api.meta import revision
    from moorage.api.v1alpha1.node_claims import NODE_CLAIMS

    kind, bare = kind_and_name(name, {"pod": ("po",), "nodeclaim": ("nc",)})

    async def find(client: "Client") -> "NodeClaim":
        pod = bare if "/" in bare else f"{namespace or client.namespace}/{bare}"
        claims = await client.list(NODE_CLAIMS)
        if kind == "nodeclaim":
            found = [claim for claim in claims if claim.key == bare]
        else:
            found = [claim for claim in claims if claim.spec.pod_ref.key == pod]
        if not found:
            raise MoorageError(f"there is no claim for {quoted(name)}. See: moorage burst list")
        return max(found, key=lambda claim: (claim.metadata.creation_timestamp, revision(claim)))

    claim = with_cluster(kubeconfig, context, find)
    status = claim.status
    attempts = [*status.history, *([status.attempt] if status.attempt else [])]
    details = _fields(claim) | {"attempts": attempts, "skipped": status.skipped}
    print_result(output, details, lambda _: _describe(claim, attempts))


def _fields(claim: "NodeClaim") -> dict[str, Any]:
    spec = claim.spec
    status = claim.status
    offer = status.attempt.offer if status.attempt else spec
    return {
        "pod": spec.pod_ref.key,
        "pool": spec.pool_ref,
        "phase": status.phase or "",
        "reason": status.reason,
        "provider": offer.provider,
        "region": spec.region or offer.region,
        "accelerator": offer.accelerator,
        "hourlyUSD": status.hourly_usd,
        "costUSD": round(status.cost_at(clock.now()), 4),
        "instanceID": status.instance_id,
        "claim": claim.key,
        "fleetHasRoom": status.fleet_room_since is not None,
        "message": status.message,
    }


def print_claims(claims: "list[NodeClaim]", output: Format) -> None:
    print_columns(output, list(_COLUMNS), map(_cells, claims), wide=["MESSAGE"])


def _cells(claim: "NodeClaim") -> list[object]:
    fields = _fields(claim)
    ending = claim.status.ending
    if fields["reason"] == "Terminated":
        # That only repeats the phase.
        fields["reason"] = ending and ending.disruption
    return [_cell(fields[name]) for name in _COLUMNS.values()]


def _cell(value: object) -> object:
    if value is True:
        return "has room"
    return f"{value:.2f}" if isinstance(value, float) else value or "-"


def _describe(claim: "NodeClaim", attempts: "list[Attempt]") -> None:
    from moorage.burst.decisions.offers import label

    print_claims([claim], Format.TABLE)
    if claim.status.message:
        say()
        say(claim.status.message)
    if attempts:
        say()
        rows = (
            (f"{one.requested_at:%Y-%m-%dT%H:%M:%SZ}", label(one.offer), one.outcome or "-", one.message)
            for one in attempts
        )
        print_table(("REQUESTED", "OFFER", "OUTCOME", "MESSAGE"), rows)
    if skipped := claim.status.skipped:
        say()
        print_table(
            ("SKIPPED", "REASON", "MESSAGE"), ((one.offer, one.reason, one.message) for one in skipped)
        )
