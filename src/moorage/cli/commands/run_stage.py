"""`moorage run-stage`."""

from typing import Annotated

import typer

from moorage.cli.options import Context, Kubeconfig
from moorage.cli.output import complain
from moorage.errors import MoorageError


def run_stage(
    mode: Annotated[
        str, typer.Argument(help="A stage such as apply, its check such as apply-check, or interrupt.")
    ],
    words: Annotated[list[str] | None, typer.Argument(metavar="[MOUNT] COPY_DIR [PAYLOAD]")] = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Run one stage of a package as root on the host at MOUNT. Maintenance Jobs call this."""
    from moorage.maintenance.runner.entry import run_stage as run

    try:
        run(mode, words or ())
    except MoorageError as error:
        # Packages expect 0 or 1 of their agent.
        complain(str(error))
        raise typer.Exit(1) from error


def register(app: typer.Typer) -> None:
    app.command("run-stage")(run_stage)
