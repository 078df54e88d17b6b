"""`moorage gateway`."""

from typing import Annotated

import typer

from moorage.cli.options import Config, Context, Kubeconfig, Overrides, run_until_stopped
from moorage.cli.output import configure_logs


def gateway(
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Port 0 takes a free one.")
    ] = "127.0.0.1:0",
    advertise: Annotated[
        str, typer.Option(metavar="HOST", help="Where other gateways reach this one. Default: as --listen.")
    ] = "",
) -> None:
    """Take calls to functions, and serve their management routes."""
    from moorage.functions.gateway.process import run_gateway
    from moorage.functions.settings import FunctionSettings
    from moorage.http.server import parse_address
    from moorage.kube.credentials import Target
    from moorage.runtime.settings import Settings

    host, port = parse_address(listen, "--listen")
    settings = Settings(config, overrides or ()).section("functions", FunctionSettings)
    configure_logs()
    run_until_stopped(run_gateway(Target(kubeconfig, context), settings, host, port, advertise))


def register(app: typer.Typer) -> None:
    app.command()(gateway)
