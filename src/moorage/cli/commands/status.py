"""`moorage status`. It reads the API server, and needs no controller."""

from typing import Annotated

import typer

from moorage.cli.options import (
    AllNamespaces,
    Config,
    Context,
    Format,
    Kubeconfig,
    Output,
    Overrides,
    with_cluster,
)
from moorage.cli.output import print_data
from moorage.cli.status_output import print_status
from moorage.errors import MoorageError

Nodes = Annotated[
    list[str] | None,
    typer.Option("--node", metavar="NAME", help="Only this node, or those like 'h100-*'; may be repeated."),
]
Model = Annotated[str, typer.Option("--model", help="Only cards of this model, such as H100.")]
State = Annotated[
    str,
    typer.Option(
        "--state", help="Only cards that are used, committed, lendable, lent, draining, broken or free."
    ),
]
Team = Annotated[str, typer.Option("--team", help="Only the cards and pods of this Team and those below it.")]
OneNamespace = Annotated[
    str, typer.Option("--namespace", "-n", help="Only this namespace's cards and pods. Default: all.")
]


def status(
    nodes: Nodes = None,
    model: Model = "",
    state: State = "",
    team: Team = "",
    namespace: OneNamespace = "",
    all_namespaces: AllNamespaces = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Show how the cards stand, who holds them, and which pods wait.

    Long lists are cut short. `-o wide` lists every card and every waiting pod.
    """
    from moorage.controller.components import snapshot
    from moorage.controller.status import fleet_status
    from moorage.controller.status_filter import StatusFilter
    from moorage.kube.errors import ForbiddenError
    from moorage.runtime.settings import Settings

    settings = Settings(config, overrides or ())
    wanted = StatusFilter(nodes or (), model, state.lower(), team, "" if all_namespaces else namespace)
    try:
        runtime, _ = with_cluster(kubeconfig, context, lambda client: snapshot(client, settings))
    except ForbiddenError as error:
        queue = f"moorage queue -n {namespace}" if namespace else "moorage queue"
        raise MoorageError(
            f"status shows every team, and needs the right to read the whole cluster. "
            f"For your own team's waiting work and quota, run `{queue}`. ({error})"
        ) from None

    fleet = fleet_status(runtime, wanted)
    if output.is_data:
        print_data(output, fleet)
    else:
        print_status(fleet, wide=output.is_wide, with_waiting=not (nodes or model or state))


def register(app: typer.Typer) -> None:
    app.command()(status)
