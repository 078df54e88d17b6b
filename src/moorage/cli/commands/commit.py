"""`moorage commit`."""

from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from msgspec.structs import replace

from moorage.cli.commitment_requests import (
    Call,
    fleet_state,
    for_administrators,
    own_namespace,
    submit,
    window,
)
from moorage.cli.options import (
    Config,
    Context,
    DryRun,
    Format,
    Kubeconfig,
    Output,
    Overrides,
    Yes,
    add_alias,
    confirm,
    pairs,
    with_cluster,
)
from moorage.cli.output import print_data, print_result, say
from moorage.cli.times import zone_named
from moorage.errors import InputError, MoorageError, quoted

if TYPE_CHECKING:
    from moorage.api.v1alpha1.commitments import CommitmentSpec
    from moorage.commitments.commands.bookings import CommitmentView, SlotView
    from moorage.kube.client import Client

Name = Annotated[str, typer.Argument(metavar="NAME", show_default=False)]
Count = Annotated[int, typer.Option("--gpus", "--count", min=1, max=100_000, help="Cards, or shares.")]
Team = Annotated[str, typer.Option("--team", help="A Team, or a namespace that is in none.")]
Model = Annotated[str, typer.Option("--model", help="Whole words of the card's name, such as H100.")]
PerNode = Annotated[int | None, typer.Option("--per-node", min=1, max=64, help="Cards that stay together.")]
Start = Annotated[
    str | None, typer.Option("--start", help='"2027-01-07 09:00", "thursday 09:00", +3d or now.')
]
End = Annotated[str | None, typer.Option("--end", help="As --start, or open. +3d counts from now.")]
Length = Annotated[str | None, typer.Option("--for", help="How long from the start, such as 4d.")]
Zone = Annotated[str | None, typer.Option("--tz", help="For times with no offset. Default: this machine's.")]
Timeout = Annotated[float, typer.Option("--timeout", min=0, help="Seconds to wait for the controller.")]
OwnNamespace = Annotated[
    str | None,
    typer.Option("--namespace", "-n", help="Book out of its team's quota. The default for its users."),
]


def _counted(spec: "CommitmentSpec", count: int) -> "CommitmentSpec":
    if spec.gpus is None:
        raise InputError("--gpus: this commitment is for VMs. Change it through Limes.")
    return replace(spec, gpus=replace(spec.gpus, count=count))


def create(
    name: Name,
    gpus: Count,
    team: Team = "",
    namespace: OwnNamespace = None,
    model: Model = "",
    per_node: PerNode = None,
    memory_mib: Annotated[int | None, typer.Option("--memory-mib", help="Book shares of this size.")] = None,
    cores: Annotated[int | None, typer.Option("--cores", help="Percent of a card in each share.")] = None,
    cpu: Annotated[
        str | None, typer.Option("--cpu", help="With each card. Default: the node's share.")
    ] = None,
    memory: Annotated[str | None, typer.Option("--memory", help="The node's memory, likewise.")] = None,
    start: Start = None,
    end: End = None,
    length: Length = None,
    lend: Annotated[bool, typer.Option("--lend", help="Let preemptible pods use idle cards.")] = False,
    adopt: Annotated[bool, typer.Option(help="Count the team's running pods towards the amount.")] = True,
    selector: Annotated[list[str] | None, typer.Option("--node-selector", metavar="NAME=VALUE")] = None,
    required_topology: Annotated[
        str, typer.Option(metavar="LABEL", help="All on nodes with one value of this label.")
    ] = "",
    preferred_topology: Annotated[
        str, typer.Option(metavar="LABEL", help="On as few values of this label as can be.")
    ] = "",
    dry_run: DryRun = False,
    timeout: Timeout = 60,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Book GPUs for a team. A refusal stores nothing, names what would fit, and exits 1."""
    from moorage.api.v1alpha1.commitments import CommitmentSpec
    from moorage.api.v1alpha1.reservations import Gpus
    from moorage.api.v1alpha1.topologies import WantedTopology

    call = Call(
        kubeconfig, context, config, overrides, output, zone_named(tz), dry_run, timeout, namespace=namespace
    )
    spec = CommitmentSpec(
        team=team,
        gpus=Gpus(gpus, model, per_node, memory_mib, cores, cpu, memory),
        lend=lend,
        adopt=adopt,
        node_selector=pairs(selector, "--node-selector"),
        topology=WantedTopology(required_topology, preferred_topology)
        if required_topology or preferred_topology
        else None,
        **window(start, end, length, call.zone),
    )
    submit(call, name, lambda _: spec)


def resize(
    name: Name,
    namespace: OwnNamespace = None,
    gpus: Annotated[int | None, typer.Option("--gpus", "--count", min=1, max=100_000)] = None,
    start: Start = None,
    end: End = None,
    length: Length = None,
    dry_run: DryRun = False,
    timeout: Timeout = 60,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Change the amount or the window. After a refusal the commitment is as it was."""
    call = Call(
        kubeconfig, context, config, overrides, output, zone_named(tz), dry_run, timeout, namespace=namespace
    )
    if not (gpus or start or end or length):
        raise InputError("give --gpus, --start, --end or --for")

    def change(old: "CommitmentSpec") -> "CommitmentSpec":
        return replace(_counted(old, gpus) if gpus else old, **window(start, end, length, call.zone, old))

    submit(call, name, change, name)


def move(
    name: Name,
    team: Team,
    dry_run: DryRun = False,
    yes: Yes = False,
    timeout: Timeout = 60,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Give a commitment, with its cards, to another team. The old team's pods in it become borrowers."""
    call = Call(kubeconfig, context, config, overrides, output, zone_named(tz), dry_run, timeout, yes)
    submit(call, name, lambda old: replace(old, team=team), name)


def split(
    name: Name,
    new: Annotated[str, typer.Argument(metavar="NEW", show_default=False)],
    gpus: Count,
    team: Annotated[str | None, typer.Option("--team", help="Default: the same team.")] = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    timeout: Timeout = 60,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Take some of a commitment's cards, idle ones first, for a new one."""
    call = Call(kubeconfig, context, config, overrides, output, zone_named(tz), dry_run, timeout, yes)
    if new == name:
        raise InputError(f"NEW: there is a commitment {quoted(new)} already")
    fields = {"split_from": name, "commitment_uuid": ""}
    submit(call, new, lambda old: replace(_counted(old, gpus), team=team or old.team, **fields), name)


def cancel(
    name: Name,
    namespace: OwnNamespace = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Give a commitment's cards back. Its pods keep running, as borrowers."""
    from moorage.api.meta import Kind, Object
    from moorage.api.v1alpha1.bookings import BOOKINGS
    from moorage.api.v1alpha1.commitments import COMMITMENTS
    from moorage.cli.commitment_output import amount
    from moorage.commitments.commands import bookings, own_bookings

    async def find(client: "Client") -> "tuple[Kind[Any], Object, CommitmentView]":
        if own := await own_namespace(client, namespace):
            booking = await own_bookings.fetch(client, own, name)
            return BOOKINGS, booking, own_bookings.view(booking)
        commitment = await bookings.fetch(client, name)
        return COMMITMENTS, commitment, await bookings.with_slots(client, commitment)

    async def delete(client: "Client") -> "CommitmentView":
        kind, stored, view = await find(client)
        if not dry_run:
            confirm(f"Give back {amount(view.accepted_spec or view.spec)} of {view.spec.owner}?", yes=yes)
            await client.delete(kind, stored)
        return replace(view, state="Cancelled", dry_run=dry_run)

    view = with_cluster(kubeconfig, context, delete)
    if output.is_data:
        print_data(output, view)
        return
    given_back = "" if view.spec.booking else f" Slots given back: {len(view.slots)}."
    say(f"{name}: {'would be ' if dry_run else ''}Cancelled.{given_back}")
    if view.users:
        say(f"These keep running, and those placed in it become borrowers: {', '.join(view.users)}")


def list_commitments(
    namespace: OwnNamespace = None,
    team: Annotated[str | None, typer.Option("--team", help="Only this team's.")] = None,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """List commitments, with a timeline."""
    from moorage.api.v1alpha1.bookings import BOOKINGS
    from moorage.cli.commitment_output import print_list
    from moorage.commitments.commands import bookings, own_bookings

    async def read(client: "Client") -> "list[CommitmentView]":
        if own := await own_namespace(client, namespace):
            return [own_bookings.view(booking) for booking in await client.list(BOOKINGS, own)]
        return await bookings.views(client)

    zone = zone_named(tz)
    views = [view for view in with_cluster(kubeconfig, context, read) if team in (None, view.spec.owner)]
    print_result(output, views, lambda views: print_list(views, zone))


def show(
    name: Name,
    namespace: OwnNamespace = None,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Show one commitment and its slots."""
    from moorage.cli.commitment_output import print_view
    from moorage.commitments.commands import bookings, own_bookings

    async def read(client: "Client") -> "CommitmentView":
        if own := await own_namespace(client, namespace):
            return own_bookings.view(await own_bookings.fetch(client, own, name))
        return await bookings.with_slots(client, await bookings.fetch(client, name))

    zone, view = zone_named(tz), with_cluster(kubeconfig, context, read)
    print_result(output, view, lambda view: print_view(view, zone))


def explain(
    name: Name,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Show the recent decisions about a commitment's slots, one Reservation, or a VM by its id."""
    from moorage.api.v1alpha1.reservations import RESERVATIONS
    from moorage.cli.commitment_output import print_decisions
    from moorage.commitments.commands import bookings
    from moorage.commitments.decisions.nova.cases import flight_name
    from moorage.commitments.routes.liquid.changes import commitment_name

    async def read(client: "Client") -> "list[SlotView]":
        if await own_namespace(client, None):
            raise for_administrators("reading the decisions about slots")
        slots = await client.list(RESERVATIONS)
        return [
            bookings.slot_view(s)
            for s in slots
            if name
            and (s.spec.commitment in (name, commitment_name(name)) or s.key in (name, flight_name(name)))
        ]

    zone, slots = zone_named(tz), with_cluster(kubeconfig, context, read)
    if not slots:
        raise MoorageError(f"no slot belongs to a commitment, Reservation or VM {quoted(name)}")
    print_result(output, slots, lambda slots: print_decisions(slots, zone))


def availability(
    namespace: OwnNamespace = None,
    model: Model = "",
    per_node: PerNode = None,
    team: Annotated[str, typer.Option("--team", help="Count this team's pods as adoptable.")] = "",
    start: Start = None,
    end: End = None,
    length: Length = None,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
    config: Config = None,
    overrides: Overrides = None,
) -> None:
    """Show how many whole cards could be promised over time, by default for the next two weeks."""
    from moorage.api.v1alpha1.bookings import BookedGpus
    from moorage.cli.commitment_output import print_availability
    from moorage.commitments.reports import availability as report
    from moorage.kube.queries import ask
    from moorage.placement.model.pausable import finish

    zone = zone_named(tz)
    times = window(start, end, length or (None if end else "2w"), zone)
    wanted = report.Wanted(BookedGpus(1, model, per_node), **times)

    async def read(client: "Client") -> report.Availability:
        if own := await own_namespace(client, namespace):
            return await ask(client, own, "availability", msgspec.structs.asdict(wanted), report.Availability)
        return finish(report.availability(await fleet_state(client, config, overrides), team, wanted))

    found = with_cluster(kubeconfig, context, read)
    print_result(output, found.steps, lambda _: print_availability(found, model, zone))


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Promise GPUs to a team, now or for a later window.")
    group.command("list")(list_commitments)
    group.command("get")(show)
    group.command("create")(create)
    group.command("set")(resize)
    group.command("delete")(cancel)
    for command in (move, split, availability, explain):
        group.command()(command)
    add_alias(group, "show", show)
    add_alias(group, "resize", resize)
    add_alias(group, "cancel", cancel)
    app.add_typer(group, name="commit")
