"""`moorage audit`. It reads the API server, and needs no controller."""

from typing import TYPE_CHECKING

import typer

from moorage.cli.options import (
    Context,
    Format,
    Kubeconfig,
    Output,
    with_cluster,
)
from moorage.cli.output import print_data, print_table, say

if TYPE_CHECKING:
    from moorage.kube.client import Client
    from moorage.runtime.component import Finding


def audit(kubeconfig: Kubeconfig = None, context: Context = None, output: Output = Format.TABLE) -> None:
    """Recompute usage from a fresh listing, and exit 1 if anything is over-booked."""
    from moorage.controller.components import all_components

    async def check(client: "Client") -> "list[Finding]":
        return [finding for component in all_components() for finding in await component.audit(client)]

    findings = with_cluster(kubeconfig, context, check)
    if output.is_data:
        print_data(output, findings)
    elif findings:
        print_table(("SUBJECT", "PROBLEM"), ((finding.subject, finding.problem) for finding in findings))
    else:
        say("Clean: nothing is over-booked.")
    if findings:
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(audit)
