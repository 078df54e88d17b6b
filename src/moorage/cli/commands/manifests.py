"""`moorage manifests`."""

from typing import Annotated

import typer

from moorage.cli.options import Config, Context, Format, Kubeconfig, Output, Overrides
from moorage.cli.output import print_data, print_json, print_yaml
from moorage.errors import InputError


def manifests(
    crds: Annotated[bool, typer.Option("--crds", help="Only the CustomResourceDefinitions.")] = False,
    alerts: Annotated[bool, typer.Option("--alerts", help="Only a rule file for Prometheus.")] = False,
    grafana: Annotated[bool, typer.Option("--grafana", help="Only the Grafana dashboard, as JSON.")] = False,
    config: Config = None,
    overrides: Overrides = None,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Print what an install applies. It contacts no cluster."""
    from moorage import install
    from moorage.documents import parse_document
    from moorage.install.monitoring import alert_rules
    from moorage.install.monitoring.grafana import grafana_dashboard
    from moorage.runtime.settings import Settings

    if crds + alerts + grafana > 1:
        raise InputError("give at most one of --crds, --alerts and --grafana")
    if alerts and output is not Format.JSON:
        print(alert_rules(), end="")
        return
    if alerts or grafana:
        print_data(output, grafana_dashboard() if grafana else parse_document(alert_rules(), "alerts"))
        return
    found = install.definitions() if crds else install.manifests(Settings(config, overrides or ()))
    if output is Format.JSON:
        print_json(found)
    else:
        print_yaml(found)


def register(app: typer.Typer) -> None:
    app.command()(manifests)
