"""`moorage explain`. It works the answer out itself if it may read the whole cluster, and else asks."""

import contextlib
from pathlib import Path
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
from moorage.cli.output import print_result, say, tell

if TYPE_CHECKING:
    from moorage.kube.client import Client
    from moorage.runtime.explanations import Explanation

_PATIENCE_SECONDS = 15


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
    from moorage.kube.errors import ForbiddenError
    from moorage.kube.queries import may_read_the_fleet

    async def read(client: "Client") -> "Explanation":
        if await may_read_the_fleet(client):
            # Such a user may still lack the right to list some other kind.
            with contextlib.suppress(ForbiddenError):
                return await _from_a_snapshot(client, pod, namespace or client.namespace, config, overrides)
        return await _from_the_controller(client, pod, namespace or client.namespace)

    print_result(output, with_cluster(kubeconfig, context, read), _print_explanation)


async def _from_a_snapshot(
    client: "Client", wanted: str, namespace: str, config: Path | None, overrides: list[str] | None
) -> "Explanation":
    from moorage.controller.components import snapshot
    from moorage.runtime.settings import Settings
    from moorage.scheduling.decisions.workloads import find_pod
    from moorage.scheduling.reports.explain import explain_on_snapshot

    runtime, components = await snapshot(client, Settings(config, overrides or ()))
    return explain_on_snapshot(runtime, components, find_pod(runtime.pods.items, wanted, namespace))


async def _from_the_controller(client: "Client", wanted: str, namespace: str) -> "Explanation":
    from moorage.kube.queries import NoAnswerError, ask, pods_instead
    from moorage.runtime.explanations import Explanation, from_the_pod_alone
    from moorage.scheduling.decisions.workloads import find_pod, namespace_in

    namespace = namespace_in(wanted) or namespace
    try:
        arguments = {"pod": wanted, "namespace": namespace}
        return await ask(client, namespace, "explain", arguments, Explanation, seconds=_PATIENCE_SECONDS)
    except NoAnswerError as error:
        pods = {pod.key: pod for pod in await pods_instead(client, namespace, error)}
        tell(f"warning: {error} This is what the pod itself says.")
        return from_the_pod_alone(find_pod(pods, wanted, namespace))


def _print_explanation(explanation: "Explanation") -> None:
    say(f"{explanation.pod}: {explanation.state}. {explanation.summary}")
    if explanation.asked:
        say(f"It asks for {explanation.asked}.")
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
    app.command()(explain)
