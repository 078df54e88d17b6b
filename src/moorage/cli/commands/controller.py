"""`moorage controller`."""

from typing import Annotated

import typer

from moorage.cli.options import Config, Context, Kubeconfig, Overrides, run_until_stopped
from moorage.cli.output import configure_logs


def controller(
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
    listen: Annotated[
        str,
        typer.Option(metavar="HOST:PORT", help="For health, metrics and routes. Port 0 takes a free one."),
    ] = "127.0.0.1:0",
    advertise: Annotated[
        str, typer.Option(metavar="HOST", help="Where standbys reach this replica. Default: as --listen.")
    ] = "",
    shadow: Annotated[
        bool, typer.Option("--shadow", help="Write nothing; report what Moorage would have placed.")
    ] = False,
) -> None:
    """Run the scheduler and the controllers."""
    from moorage.controller.process import run_controller
    from moorage.controller.shadow import run_shadow
    from moorage.http.server import parse_address
    from moorage.kube.credentials import Target
    from moorage.runtime.settings import Settings

    host, port = parse_address(listen, "--listen")
    settings = Settings(config, overrides or ())
    configure_logs()
    common = (Target(kubeconfig, context), settings, host, port)
    run_until_stopped(run_shadow(*common) if shadow else run_controller(*common, advertise))


def register(app: typer.Typer) -> None:
    app.command()(controller)
