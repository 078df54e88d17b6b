"""`moorage function status`."""

from collections import Counter
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from moorage import clock
from moorage.cli.function_stops import Context, Json, chosen_format
from moorage.cli.options import Format, Kubeconfig, Output, with_cluster
from moorage.cli.output import print_data, print_table, say

if TYPE_CHECKING:
    from moorage.controller.status import FleetStatus
    from moorage.kube.client import Client
    from moorage.kube.lease import Lease


def _renewed(lease: "Lease") -> bool:
    from datetime import datetime

    spec = lease.spec
    at = datetime.fromisoformat(spec.renew_time).timestamp() if spec.renew_time else 0
    return bool(spec.holder_identity) and clock.now() < at + spec.lease_duration_seconds


def _by_model(fleet: "FleetStatus") -> list[dict[str, Any]]:
    """In whole cards: one that has any holder is allocated."""
    allocated = Counter(card.model for node in fleet.nodes for card in node.cards if card.holders)
    return [
        {"gpu": model, "capacity": count.cards, "allocated": allocated[model], "available": count.whole_free}
        for model, count in fleet.summary.by_model.items()
    ]


async def _look(client: "Client") -> dict[str, Any]:
    from moorage.api.k8s.config_data import CONFIG_MAPS
    from moorage.api.meta import SYSTEM_NAMESPACE
    from moorage.controller.components import snapshot
    from moorage.controller.status import fleet_status
    from moorage.functions.commands.kill import cluster_identity
    from moorage.functions.mode import MODE_MAP, mode_of
    from moorage.functions.state import REPLICA
    from moorage.kube.lease import LEASES
    from moorage.runtime.runtime import LEASE_NAME
    from moorage.runtime.settings import Settings

    live = [lease.metadata.name for lease in await client.list(LEASES, SYSTEM_NAMESPACE) if _renewed(lease)]
    cluster, gateways = await cluster_identity(client), sum(name.startswith(REPLICA) for name in live)
    runtime, _ = await snapshot(client, Settings())
    return {
        "clusterId": cluster.id,
        "clusterName": cluster.name,
        "clientVersion": version("moorage"),
        "mode": mode_of(await client.get(CONFIG_MAPS, MODE_MAP, SYSTEM_NAMESPACE)),
        "healthy": LEASE_NAME in live and gateways > 0,
        "controller": LEASE_NAME in live,
        "gateways": gateways,
        "gpus": _by_model(fleet_status(runtime)),
    }


def status(
    kubeconfig: Kubeconfig = None, context: Context = None, output: Output = Format.TABLE, json: Json = False
) -> None:
    """Show whether functions can be served, and the cards of each model."""
    found = with_cluster(kubeconfig, context, _look)
    output = chosen_format(output, json)
    if output.is_data:
        print_data(output, found)
        return
    say(f"Cluster: {found['clusterName'] or found['clusterId']}. Mode: {found['mode']}.")
    say(f"Controller: {'leading' if found['controller'] else 'down'}. Gateways: {found['gateways']}.")
    say()
    print_table(("GPU", "CAPACITY", "ALLOCATED", "AVAILABLE"), (list(row.values()) for row in found["gpus"]))
