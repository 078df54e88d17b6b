"""`moorage agent` and `moorage clean-nodes`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.options import Config, Context, Kubeconfig, Overrides, run_until_stopped, with_cluster
from moorage.cli.output import configure_logs, say, tell

if TYPE_CHECKING:
    from moorage.kube.client import Client


def agent(
    node: Annotated[str, typer.Option("--node", envvar="NODE_NAME", help="The name of this Node.")],
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
    host_root: Annotated[Path, typer.Option(help="Where the node's files are mounted.")] = Path("/"),
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="For health and metrics.")] = "127.0.0.1:0",
) -> None:
    """Run on a GPU node: report its cards, and hand them to its containers."""
    from moorage.agent.process import AgentOptions, run_agent
    from moorage.agent.settings import AgentSettings
    from moorage.http.server import parse_address
    from moorage.kube.credentials import Target
    from moorage.runtime.settings import Settings
    from moorage.scheduling.settings import SchedulingSettings

    address = parse_address(listen, "--listen")
    settings = Settings(config, overrides or ())
    webhook = settings.section("scheduling", SchedulingSettings).webhook
    sets_class = webhook.enabled and bool(webhook.runtime_class_name)
    options = AgentOptions(node, host_root, settings.section("agent", AgentSettings), sets_class)
    configure_logs()
    run_until_stopped(run_agent(Target(kubeconfig, context), options, *address))


def clean_nodes(
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only name the nodes.")] = False,
) -> None:
    """Remove the registrations that stopped agents have left on their nodes, as after an uninstall."""
    from moorage.agent.registration import without_agent
    from moorage.api.k8s.nodes import NODES

    async def clean(client: "Client") -> None:
        found = [(node, patch) for node in await client.list(NODES) if (patch := without_agent(node))]
        if not found:
            tell("No node has a stopped agent's registration.")
        for node, patch in found:
            if not dry_run:
                await client.patch(NODES, node, patch, if_unchanged=True)
            say(node.key)

    with_cluster(kubeconfig, context, clean)


def register(app: typer.Typer) -> None:
    for command in (agent, clean_nodes):
        app.command()(command)
