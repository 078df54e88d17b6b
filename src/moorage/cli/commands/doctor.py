"""`moorage doctor`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.options import (
    Config,
    Context,
    Format,
    Kubeconfig,
    Output,
    Overrides,
    with_cluster,
)
from moorage.cli.output import print_data, say, tell
from moorage.errors import InputError, some

if TYPE_CHECKING:
    from moorage.doctor.findings import Diagnosis
    from moorage.kube.client import Client


def doctor(
    probe: Annotated[
        bool, typer.Option("--probe", help="Also run one small GPU pod, and check its card and limit.")
    ] = False,
    node: Annotated[
        str, typer.Option(metavar="NAME", help="Where the probe runs. Default: any GPU node.")
    ] = "",
    probe_image: Annotated[
        str, typer.Option(metavar="IMAGE", help="One with `sh` and glibc. Default: install.image.")
    ] = "",
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="How long the probe may take.")] = "3m",
    bundle: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also write a .tar.gz for a bug report, with no secret."),
    ] = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", help="For the probe's pod. Default: the context's.")
    ] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Check a cluster before or after an install, and exit 1 on a blocker."""
    from moorage.api import durations
    from moorage.doctor.bundle import write_bundle
    from moorage.doctor.checks import diagnose
    from moorage.doctor.findings import Severity, merged
    from moorage.doctor.observe import observe
    from moorage.doctor.probe import ProbeOptions, run_probe
    from moorage.runtime.settings import Settings

    if (node or probe_image) and not probe:
        raise InputError("--node and --probe-image are for the probe. Add --probe.")
    settings = Settings(config, overrides or ())
    seconds = durations.seconds(timeout)

    async def examine(client: "Client") -> "list[Diagnosis]":
        observed = await observe(client, settings)
        findings = diagnose(observed)
        if probe:
            tell("Running the probe's pod")
            options = ProbeOptions(namespace or client.namespace, probe_image, node, seconds)
            result = await run_probe(client, observed, options)
            findings = merged([*findings, *result.findings])
            if result.summary:
                tell(result.summary)
        if bundle:
            await write_bundle(client, observed, findings, bundle)
            tell(f"Wrote {bundle}. It names your nodes, pods and images: read it before you share it.")
        return findings

    findings = with_cluster(kubeconfig, context, examine)
    if output.is_data:
        print_data(output, findings)
    else:
        _print_findings(findings)
    if any(finding.severity is Severity.BLOCKER for finding in findings):
        raise typer.Exit(1)


def _print_findings(findings: "list[Diagnosis]") -> None:
    for finding in findings:
        say(f"{finding.severity.upper()} [{finding.check}] {some(finding.subjects)}")
        say(f"  {finding.problem}")
        say(f"  fix: {finding.fix}")
    if not findings:
        tell("Nothing is wrong.")


def register(app: typer.Typer) -> None:
    app.command()(doctor)
