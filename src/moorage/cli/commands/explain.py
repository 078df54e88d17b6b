"""`moorage explain`."""

from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.options import (
    Config,
    Context,
    Format,
    Kubeconfig,
    Namespace,
    Output,
    Overrides,
    with_cluster,
)
from moorage.cli.output import print_result, say

if TYPE_CHECKING:
    from moorage.controller.explain import Explanation


def explain(
    pod: Annotated[
        str, typer.Argument(metavar="POD", help="NAME or NAMESPACE/NAME; or an owner, such as job/NAME.")
    ],
    namespace: Namespace = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Say why a pod waits and what would let it fit, or why it is where it is."""
    from moorage.controller.components import snapshot
    from moorage.controller.explain import explain_pod
    from moorage.controller.workloads import find_pod
    from moorage.runtime.settings import Settings

    settings = Settings(config, overrides or ())
    runtime, components = with_cluster(kubeconfig, context, lambda client: snapshot(client, settings))
    found = find_pod(runtime.pods.items, pod, namespace or runtime.client.namespace)
    print_result(output, explain_pod(runtime, components, found), _print_explanation)


def _print_explanation(explanation: "Explanation") -> None:
    say(f"{explanation.pod}: {explanation.state}. {explanation.summary}")
    for note in explanation.notes:
        say(note)
    for group in explanation.refused:
        others = [name for name in group.nodes if name != group.closest]
        more = f" and {len(others) - 3} more" if len(others) > 3 else ""
        say()
        say(f"{group.closest} (likewise {', '.join(others[:3])}{more})" if others else group.closest)
        for obstacle in group.obstacles:
            named = obstacle.reason in obstacle.problem
            say(f"  {obstacle.problem}" if named else f"  {obstacle.reason}: {obstacle.problem}")
            say(f"    to fit: {obstacle.fix}")


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Look at the fleet")(explain)
