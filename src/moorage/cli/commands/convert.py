"""`moorage convert`."""

from pathlib import Path
from typing import Annotated

import typer

from moorage.cli.options import Context, Format, Kubeconfig, Output
from moorage.cli.output import print_json, print_yaml, tell


def convert(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="YAML or JSON manifests; - reads stdin.")],
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Rewrite the manifests of a system that Moorage replaces. It contacts no cluster."""
    from moorage.api.conversion import convert_all
    from moorage.controller.components import all_components
    from moorage.documents import read_documents

    converters = [converter for component in all_components() for converter in component.converters]
    parts = list(convert_all(read_documents(file), converters))
    manifests = [part for part in parts if not isinstance(part, str)]
    for part in parts:
        if isinstance(part, str):
            tell(f"note: {part}")
    if output is Format.JSON:
        print_json(manifests)
    else:
        print_yaml(manifests)


def register(app: typer.Typer) -> None:
    app.command()(convert)
