"""Carries out `moorage commit`: by Commitments for an administrator, and else by Bookings."""

from collections.abc import Callable
from datetime import datetime, tzinfo
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import typer

from moorage import clock
from moorage.cli.options import Format, confirm, with_cluster
from moorage.cli.output import print_result, tell
from moorage.cli.times import parse_span, parse_time, show_time
from moorage.errors import InputError, MoorageError

if TYPE_CHECKING:
    from moorage.api.v1alpha1.commitments import CommitmentSpec
    from moorage.commitments.commands.bookings import CommitmentView
    from moorage.commitments.state import CommitmentsState
    from moorage.kube.client import Client

Change = Callable[["CommitmentSpec"], "CommitmentSpec"]


class Call(NamedTuple):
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
    namespace: str | None = None


def _now() -> datetime:
    return clock.utc_now().replace(microsecond=0)


def window(
    start: str | None,
    end: str | None,
    length: str | None,
    zone: tzinfo | None,
    old: "CommitmentSpec | None" = None,
) -> dict[str, Any]:
    """The `start` and `end` that the flags ask for. What they leave unsaid stays as in `old`."""
    now = _now()
    begins = old.start if old else None
    ends = old.end if old else None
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


async def own_namespace(client: "Client", namespace: str | None) -> str:
    """Where this user's Bookings are. Empty for an administrator who names no namespace."""
    from moorage.api.v1alpha1.commitments import COMMITMENTS
    from moorage.kube.queries import may_read_the_fleet

    if namespace or not await may_read_the_fleet(client, COMMITMENTS):
        return namespace or client.namespace
    return ""


def for_administrators(what: str) -> MoorageError:
    return MoorageError(
        f"{what} takes rights in the whole cluster. In your namespace you can create, list, get, set and "
        "delete your team's own bookings."
    )


async def fleet_state(
    client: "Client", config: Path | None, overrides: list[str] | None
) -> "CommitmentsState":
    from moorage.commitments.component import CommitmentsComponent
    from moorage.controller.components import snapshot
    from moorage.runtime.settings import Settings

    _, components = await snapshot(client, Settings(config, overrides or ()))
    return next(component.state for component in components if isinstance(component, CommitmentsComponent))


def submit(call: Call, name: str, change: Change, source: str = "") -> None:
    """`change` gives the spec of `name` from that of `source`, or from an empty one."""
    from moorage.api.v1alpha1.commitments import CommitmentReason
    from moorage.cli.commitment_output import print_view
    from moorage.commitments.commands.bookings import checked_name

    async def send(client: "Client") -> "CommitmentView":
        if namespace := await own_namespace(client, call.namespace):
            return await _as_booking(client, call, namespace, name, change, source)
        return await _as_commitment(client, call, name, change, source)

    checked_name(name)
    view = with_cluster(call.kubeconfig, call.context, send)
    print_result(call.output, view, lambda _: print_view(view, call.zone))
    if view.state == CommitmentReason.REJECTED:
        raise typer.Exit(1)


async def _as_commitment(
    client: "Client", call: Call, name: str, change: Change, source: str
) -> "CommitmentView":
    from moorage.api.v1alpha1.commitments import CommitmentSpec
    from moorage.cli.commitment_output import amount
    from moorage.commitments.commands import bookings
    from moorage.placement.model.pausable import finish

    based_on = await bookings.fetch(client, source) if source else None
    stored = based_on if source == name else None
    old = CommitmentSpec()
    if based_on:
        old = based_on.status.accepted_spec or based_on.spec
    spec = change(old)
    if not spec.owner:
        raise InputError("give --team, or -n to book out of that namespace's own quota")
    if spec.booking:
        raise InputError(f"{source} was made for the Booking {spec.booking}. Change that one, with -n.")
    state = await fleet_state(client, call.config, call.overrides)
    await bookings.check(client, state, name, spec, stored)
    namespaces = state.engine.listers.namespace_labels
    is_known = spec.team in state.ledger.teams or spec.team.rpartition("/")[2] in namespaces
    if spec.team and not is_known:
        tell(f"warning: there is no Team or namespace {spec.team} yet, so no pod can use this")
    if based_on and spec.owner != old.owner and (users := based_on.status.assigned_instances):
        tell(f"These run in {source}, and may be evicted from what {spec.owner} gets: {', '.join(users)}")
        confirm(f"Give {amount(spec)} to {spec.owner}?", yes=call.yes or call.dry_run)
    if call.dry_run:
        return finish(bookings.dry_run(state, name, spec))
    return await bookings.ask(client, name, spec, stored, call.timeout)


async def _as_booking(
    client: "Client", call: Call, namespace: str, name: str, change: Change, source: str
) -> "CommitmentView":
    from moorage.api.meta import ObjectMeta
    from moorage.api.v1alpha1.commitments import CommitmentSpec
    from moorage.commitments.commands import own_bookings
    from moorage.commitments.commands.bookings import CommitmentView
    from moorage.kube.queries import ask

    if source not in ("", name):
        raise for_administrators("splitting a commitment")
    stored = await own_bookings.fetch(client, namespace, name) if source else None
    old = CommitmentSpec()
    if stored:
        shown = own_bookings.view(stored)
        old = shown.accepted_spec or shown.spec
    changed = change(old)
    if changed.team != old.team and changed.team not in (await _own_team(client, namespace), namespace):
        raise for_administrators(f"booking for the team {changed.team}")
    spec = own_bookings.booking_spec(changed)
    if call.dry_run:
        return await ask(client, namespace, "booking", {"name": name, "spec": spec}, CommitmentView)
    return await own_bookings.ask(client, ObjectMeta(name, namespace), spec, stored, call.timeout)


async def _own_team(client: "Client", namespace: str) -> str:
    from moorage.kube.queries import ask
    from moorage.teams.commands.overview import Overview

    teams = await ask(client, namespace, "team", {}, list[Overview])
    return next((team.name for team in teams if namespace in team.namespaces), "")
