"""`moorage controller`."""

from typing import Annotated

import typer

from moorage.cli.options import Config, Context, Kubeconfig, Overrides, run_until_stopped
from moorage.cli.output import configure_logs
from moorage.errors import InputError, quoted


def controller(
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    config: Config = None,
    overrides: Overrides = None,
    listen: Annotated[
        str,
        typer.Option(metavar="HOST:PORT", help="For health, metrics and routes. Port 0 takes a free one."),
    ] = "127.0.0.1:0",
) -> None:
    """Run the scheduler and the controllers."""
    from moorage.controller.process import run_controller
    from moorage.kube.credentials import Target
    from moorage.runtime.settings import Settings

    host, port = listen_address(listen)
    settings = Settings(config, overrides or ())
    configure_logs()
    run_until_stopped(run_controller(Target(kubeconfig, context), settings, host, port))


def listen_address(text: str) -> tuple[str, int]:
    host, colon, port = text.rpartition(":")
    if not colon or not port.isdecimal() or int(port) > 65535:
        raise InputError(f"--listen {quoted(text)} is not HOST:PORT, such as 0.0.0.0:9395")
    return host.strip("[]") or "0.0.0.0", int(port)


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Install and run")(controller)
