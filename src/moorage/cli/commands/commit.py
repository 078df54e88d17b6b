"""`moorage commit`."""

import itertools
from collections.abc import Callable
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer
from msgspec.structs import replace

from moorage import clock
from moorage.cli.options import (
    Config,
    Context,
    DryRun,
    Format,
    Kubeconfig,
    Output,
    Overrides,
    Yes,
    confirm,
    pairs,
    with_cluster,
)
from moorage.cli.output import print_data, print_result, print_table, say, tell
from moorage.cli.times import parse_span, parse_time, show_time, zone_named
from moorage.errors import InputError, MoorageError, quoted

if TYPE_CHECKING:
    from moorage.api.v1alpha1.commitments import CommitmentSpec
    from moorage.commitments.commands.bookings import CommitmentView, SlotView
    from moorage.commitments.state import CommitmentsState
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

_MOST_STEPS = 200


class _Call(NamedTuple):
    """The options that every command which changes a commitment has."""

    kubeconfig: Path | None
    context: str | None
    config: Path | None
    overrides: list[str] | None
    output: Format
    zone: tzinfo | None
    dry_run: bool
    timeout: float
    yes: bool = False


def _now() -> datetime:
    return clock.utc_now().replace(microsecond=0)


def _window(
    start: str | None,
    end: str | None,
    length: str | None,
    zone: tzinfo | None,
    old: "CommitmentSpec | None" = None,
) -> dict[str, Any]:
    now, (begins, ends) = _now(), (old.start, old.end) if old else (None, None)
    if end and length:
        raise InputError("give --end or --for, not both")
    if start:
        begins = parse_time(start, "--start", now, zone)
    if end:
        ends = None if end.lower() == "open" else parse_time(end, "--end", now, zone, begins)
    if length:
        ends = (begins or now) + parse_span(length, "--for")
    if ends and ends <= max(begins or now, now):
        limit = f"the start, {show_time(begins, zone)}" if begins and ends <= begins else "now"
        raise InputError(f"--end: {show_time(ends, zone)} is not after {limit}")
    return {"start": begins, "end": ends}


async def _state(client: "Client", config: Path | None, overrides: list[str] | None) -> "CommitmentsState":
    from moorage.commitments.component import CommitmentsComponent
    from moorage.controller.components import snapshot
    from moorage.runtime.settings import Settings

    _, components = await snapshot(client, Settings(config, overrides or ()))
    return next(component.state for component in components if isinstance(component, CommitmentsComponent))


def _submit(
    call: _Call, name: str, change: "Callable[[CommitmentSpec], CommitmentSpec]", source: str = ""
) -> None:
    """`change` gives the spec of `name` from that of `source`, or from an empty one."""
    from moorage.api.v1alpha1.commitments import CommitmentReason, CommitmentSpec
    from moorage.cli.commitment_output import amount, print_view
    from moorage.commitments.commands import bookings

    async def submit(client: "Client") -> "CommitmentView":
        based_on = await bookings.fetch(client, source) if source else None
        stored = based_on if source == name else None
        old = based_on.status.accepted_spec or based_on.spec if based_on else CommitmentSpec()
        spec = change(old)
        state = await _state(client, call.config, call.overrides)
        await bookings.check(client, state, name, spec, stored)
        namespaces = state.engine.listers.namespace_labels
        if (
            spec.team
            and spec.team not in state.ledger.teams
            and spec.team.rpartition("/")[2] not in namespaces
        ):
            tell(f"warning: there is no Team or namespace {spec.team} yet, so no pod can use this")
        if based_on and spec.owner != old.owner and (users := based_on.status.assigned_instances):
            tell(f"These run in {source}, and may be evicted from what {spec.owner} gets: {', '.join(users)}")
            confirm(f"Give {amount(spec)} to {spec.owner}?", yes=call.yes or call.dry_run)
        if call.dry_run:
            return bookings.dry_run(state, name, spec)
        return await bookings.ask(client, name, spec, stored, call.timeout)

    bookings.checked_name(name)
    view = with_cluster(call.kubeconfig, call.context, submit)
    print_result(call.output, view, lambda view: print_view(view, call.zone))
    if view.state == CommitmentReason.REJECTED:
        raise typer.Exit(1)


def _counted(spec: "CommitmentSpec", count: int) -> "CommitmentSpec":
    if spec.gpus is None:
        raise InputError("--gpus: this commitment is for VMs. Change it through Limes.")
    return replace(spec, gpus=replace(spec.gpus, count=count))


def create(
    name: Name,
    team: Team,
    gpus: Count,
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

    call = _Call(kubeconfig, context, config, overrides, output, zone_named(tz), dry_run, timeout)
    spec = CommitmentSpec(
        team=team,
        gpus=Gpus(gpus, model, per_node, memory_mib, cores, cpu, memory),
        lend=lend,
        adopt=adopt,
        node_selector=pairs(selector, "--node-selector"),
        topology=WantedTopology(required_topology, preferred_topology)
        if required_topology or preferred_topology
        else None,
        **_window(start, end, length, call.zone),
    )
    _submit(call, name, lambda _: spec)


def resize(
    name: Name,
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
    call = _Call(kubeconfig, context, config, overrides, output, zone_named(tz), dry_run, timeout)
    if not (gpus or start or end or length):
        raise InputError("give --gpus, --start, --end or --for")

    def change(old: "CommitmentSpec") -> "CommitmentSpec":
        return replace(_counted(old, gpus) if gpus else old, **_window(start, end, length, call.zone, old))

    _submit(call, name, change, name)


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
    call = _Call(kubeconfig, context, config, overrides, output, zone_named(tz), dry_run, timeout, yes)
    _submit(call, name, lambda old: replace(old, team=team), name)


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
    call = _Call(kubeconfig, context, config, overrides, output, zone_named(tz), dry_run, timeout, yes)
    if new == name:
        raise InputError(f"NEW: there is a commitment {quoted(new)} already")
    fields = {"split_from": name, "commitment_uuid": ""}
    _submit(call, new, lambda old: replace(_counted(old, gpus), team=team or old.team, **fields), name)


def cancel(
    name: Name,
    dry_run: DryRun = False,
    yes: Yes = False,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Give a commitment's cards back. Its pods keep running, as borrowers."""
    from moorage.api.v1alpha1.commitments import COMMITMENTS
    from moorage.cli.commitment_output import amount
    from moorage.commitments.commands import bookings

    async def delete(client: "Client") -> "CommitmentView":
        commitment = await bookings.fetch(client, name)
        view = await bookings.with_slots(client, commitment)
        if not dry_run:
            confirm(f"Give back {amount(view.accepted_spec or view.spec)} of {view.spec.owner}?", yes=yes)
            await client.delete(COMMITMENTS, commitment)
        return replace(view, state="Cancelled", dry_run=dry_run)

    view = with_cluster(kubeconfig, context, delete)
    if output.is_data:
        print_data(output, view)
        return
    say(f"{name}: {'would be ' if dry_run else ''}Cancelled. Slots given back: {len(view.slots)}.")
    if view.users:
        say(f"These keep running, and those placed in it become borrowers: {', '.join(view.users)}")


def list_commitments(
    team: Annotated[str | None, typer.Option("--team", help="Only this team's.")] = None,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """List commitments, with a timeline."""
    from moorage.cli.commitment_output import print_list
    from moorage.commitments.commands import bookings

    zone = zone_named(tz)
    views = [
        view for view in with_cluster(kubeconfig, context, bookings.views) if team in (None, view.spec.owner)
    ]
    print_result(output, views, lambda views: print_list(views, zone))


def show(
    name: Name,
    tz: Zone = None,
    kubeconfig: Kubeconfig = None,
    context: Context = None,
    output: Output = Format.TABLE,
) -> None:
    """Show one commitment and its slots."""
    from moorage.cli.commitment_output import print_view
    from moorage.commitments.commands import bookings

    async def read(client: "Client") -> "CommitmentView":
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
    from moorage.api.meta import moment
    from moorage.api.v1alpha1.reservations import Gpus, ReservationSpec
    from moorage.cli.timeline import level
    from moorage.commitments.decisions.gpu_slots import check_model
    from moorage.placement.model.pausable import finish
    from moorage.placement.reservations.holds import available, outlook

    zone, gpus = zone_named(tz), Gpus(1, model, per_node)
    asked = _window(start, end, length or (None if end else "2w"), zone)
    state = with_cluster(kubeconfig, context, lambda client: _state(client, config, overrides))
    check_model(state, gpus)
    terms = state.terms(
        ReservationSpec(
            commitment="any", team=team, gpus=gpus, start_time=asked["start"], end_time=asked["end"]
        )
    )
    steps = finish(outlook(state.engine, state.ledger, terms))
    rows = [(moment(w.start), moment(w.end) if w.end < 2**40 else None, count) for w, count in steps]
    if output.is_data:
        print_data(
            output, [{"start": since, "end": until, "available": count} for since, until, count in rows]
        )
        return
    most = max(count for *_, count in rows)
    print_table(
        ("FROM", "TO", "AVAILABLE", ""),
        (
            (show_time(since, zone), show_time(until, zone, "open"), count, level(count, most))
            for since, until, count in itertools.islice(rows, _MOST_STEPS)
        ),
    )
    if len(rows) > _MOST_STEPS:
        tell(f"{len(rows) - _MOST_STEPS} more steps follow. Use -o json, or a later --start.")
    (throughout,) = finish(available(state.engine, state.ledger, terms, [terms.window]))
    say()
    say(f"{throughout} {model or 'GPU'} can be promised for all of that time.")


def register(app: typer.Typer) -> None:
    group = typer.Typer(no_args_is_help=True, help="Promise GPUs to a team, now or for a later window.")
    group.command("list")(list_commitments)
    for command in (create, show, resize, move, split, cancel, availability, explain):
        group.command()(command)
    app.add_typer(group, name="commit", rich_help_panel="Run the fleet")
