"""`moorage up` and `moorage down`."""

import json
import shlex
from pathlib import Path
from typing import Annotated

import typer

from moorage.cli.options import Context, Kubeconfig, Overrides, run_until_stopped, with_cluster
from moorage.cli.output import say, tell
from moorage.cli.status_output import print_status

Dir = Annotated[
    Path | None,
    typer.Option(
        "--dir", help="The sandbox's folder. Default: ~/.local/state/moorage/sandbox.", show_default=False
    ),
]


def up(
    folder: Dir = None,
    empty: Annotated[bool, typer.Option("--empty", help="No nodes and no example workloads.")] = False,
    detach: Annotated[bool, typer.Option("--detach", help="Return once ready; stop with `down`.")] = False,
    overrides: Overrides = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Start a sandbox: a real Kubernetes control plane on loopback, with simulated nodes."""
    from moorage.controller.components import snapshot
    from moorage.controller.status import fleet_status
    from moorage.runtime.settings import Settings
    from moorage.sandbox.folder import Folder
    from moorage.sandbox.supervisor import check_overrides, run_sandbox, start_detached

    overrides = overrides or []
    check_overrides(overrides)
    sandbox = Folder(folder)

    def ready() -> None:
        runtime, _ = with_cluster(sandbox.kubeconfig, None, lambda client: snapshot(client, Settings()))
        print_status(fleet_status(runtime))
        say()
        say("The sandbox is up. Its nodes and their cards are simulated. To use it:")
        say(f"  source {shlex.quote(str(sandbox.env))}   # sets KUBECONFIG and PATH")
        say("  kubectl get pods -A -o wide")
        if not empty:
            say("  moorage explain research/too-big")
        say(f"The dashboard: {json.loads(sandbox.endpoints.read_text())['dashboard']}")
        stop = f"moorage down --dir {shlex.quote(str(sandbox.path))}" if folder else "moorage down"
        print(f"To stop it, keeping its state: {stop if detach else 'Ctrl-C'}", flush=True)

    if detach:
        start_detached(sandbox, empty=empty, overrides=overrides, progress=tell)
        ready()
    else:
        run_until_stopped(run_sandbox(sandbox, empty=empty, overrides=overrides, progress=tell, ready=ready))


def down(folder: Dir = None, kubeconfig: Kubeconfig = None, context: Context = None) -> None:
    """Stop a sandbox. Its state is kept for the next `up`."""
    from moorage.sandbox.folder import Folder

    sandbox = Folder(folder)
    tell("The sandbox has stopped." if sandbox.stop() else f"No sandbox is running in {sandbox.path}.")


def register(app: typer.Typer) -> None:
    for command in (up, down):
        app.command()(command)
