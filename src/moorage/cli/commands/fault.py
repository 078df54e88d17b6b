"""`moorage fault`."""

from typing import TYPE_CHECKING, Annotated

import typer

from moorage.cli.completion import names_of
from moorage.cli.options import Context, DryRun, Format, Kubeconfig, Output, Yes, confirm, with_cluster
from moorage.cli.output import print_columns, print_data, say, tell

if TYPE_CHECKING:
    from moorage.api.v1alpha1.faults import Fault
    from moorage.kube.client import Client

group = typer.Typer(help="See failed cards and nodes, and put them back in use.", no_args_is_help=True)

Names = Annotated[
    list[str],
    typer.Argument(
        metavar="FAULT...",
        help="A node's name stands for its open faults.",
        autocompletion=names_of("faults"),
    ),
]

_TIME = "%Y-%m-%d %H:%M:%S UTC"


@group.command("list")
def list_(
    released: Annotated[bool, typer.Option("--all", help="Those that are released too.")] = False,
    output: Output = Format.TABLE,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """List the open faults."""
    from moorage.repair.commands.faults import list_faults

    faults = with_cluster(kubeconfig, context, lambda client: list_faults(client, with_released=released))
    if output.is_data:
        print_data(output, faults)
    elif faults:
        headers = ("FAULT", "NODE", "CARD", "CAUSE", "PHASE", "SOURCE", "ACTION", "MESSAGE")
        print_columns(output, headers, map(_row, faults), wide=("SOURCE", "ACTION"))
    else:
        tell("There is no fault." if released else "No fault is open.")


def _row(fault: "Fault") -> list[str]:
    signal = fault.spec.signal
    cells = (fault.key, fault.spec.node, signal.card, signal.cause, fault.status.phase)
    return [cell or "-" for cell in (*cells, fault.spec.source, signal.action, fault.status.message)]


@group.command()
def get(
    names: Names, output: Output = Format.TABLE, kubeconfig: Kubeconfig = None, context: Context = None
) -> None:
    """Show what was seen, and what has been done about it."""
    from moorage.repair.commands.faults import find_faults

    faults = with_cluster(kubeconfig, context, lambda client: find_faults(client, names))
    if output.is_data:
        print_data(output, faults[0] if len(faults) == 1 else faults)
        return
    for number, fault in enumerate(faults):
        if number:
            say()
        _describe(fault)


def _describe(fault: "Fault") -> None:
    spec = fault.spec
    status = fault.status
    lines = {
        "Fault": fault.key,
        "Node": spec.node,
        "Card": spec.signal.card,
        "Cause": f"{spec.signal.cause}, which calls for: {spec.signal.action}",
        "Seen": f"{fault.metadata.creation_timestamp:{_TIME}}, by the {spec.source}: {spec.signal.message}",
        "Phase": f"{status.phase} since {status.since:{_TIME}}" if status.since else "",
        "Message": status.message,
        "Tried": ", ".join(f"{attempt.remedy} at {attempt.at:{_TIME}}" for attempt in status.attempts),
    }
    for heading, text in lines.items():
        if text:
            say(f"{heading + ':':9}{text}")


@group.command()
def clear(
    names: Names,
    dry_run: DryRun = False,
    yes: Yes = False,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
) -> None:
    """Say that a person has dealt with a fault, or reset the breaker."""
    from moorage.repair.commands.faults import clear_fault, effect_of_clearing, find_faults

    async def act(client: "Client") -> None:
        found = await find_faults(client, names)
        for fault in found:
            say(f"{fault.key}: {effect_of_clearing(fault) if fault.is_open else 'it is released already'}.")
        still_open = [fault for fault in found if fault.is_open]
        if still_open and not dry_run:
            confirm("Go on?", yes=yes)
            for fault in still_open:
                await clear_fault(client, fault)
            say("Cleared.")

    with_cluster(kubeconfig, context, act)


def register(app: typer.Typer) -> None:
    app.add_typer(group, name="fault")
