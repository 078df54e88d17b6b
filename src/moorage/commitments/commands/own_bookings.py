"""What `moorage commit` does with rights in one namespace. It writes Bookings there."""

import asyncio
from typing import Any

import msgspec

from moorage import clock
from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.bookings import BOOKINGS, Booking, BookingSpec
from moorage.api.v1alpha1.commitments import Alternatives, CommitmentReason, CommitmentSpec
from moorage.commitments.commands.bookings import CommitmentView, checked_name, invalid_field
from moorage.errors import InputError, MoorageError
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, RefusedError


def view(booking: Booking) -> CommitmentView:
    status = booking.status
    verdict = booking.verdict
    team = status.team or f"namespace/{booking.metadata.namespace}"
    instead = status.alternatives or Alternatives()
    return CommitmentView(
        booking.metadata.name,
        booking.spec.as_commitment(team, booking.key),
        verdict.reason if verdict else "Undecided",
        verdict.message if verdict else "",
        status.accepted_spec.as_commitment(team, booking.key) if status.accepted_spec else None,
        short=status.short,
        used={"gpus": status.used_gpus} if status.used_gpus else {},
        earliest_start=instead.earliest_start,
        largest_count=instead.largest_count,
    )


async def fetch(client: Client, namespace: str, name: str) -> Booking:
    if booking := await client.get(BOOKINGS, checked_name(name), namespace):
        return booking
    raise MoorageError(f"there is no booking {name} in the namespace {namespace}. See: moorage commit list")


def booking_spec(spec: CommitmentSpec) -> BookingSpec:
    """Raises InputError for what only an administrator's commitment can have."""
    own = BookingSpec.of(spec)
    if own is None:
        raise InputError("a team's own booking must end: give --for or --end")
    if own.as_commitment(spec.team, spec.booking) != spec:
        raise InputError(
            "a team's own booking is of whole cards. --memory-mib, --cores, --cpu, --memory, --node-selector "
            "and --no-adopt are for administrators."
        )
    return own


async def ask(
    client: Client, meta: ObjectMeta, spec: BookingSpec, stored: Booking | None, seconds: float
) -> CommitmentView:
    """Store a spec and wait for the answer. A spec that is rejected is taken back."""
    booking = await _send(client, meta, spec, stored)
    deadline = clock.monotonic() + seconds
    while booking.verdict is None:
        if clock.monotonic() > deadline:
            raise MoorageError(
                f"no controller answered in {seconds:g} s. The request stands. See: moorage commit list"
            )
        await asyncio.sleep(0.1)
        booking = await fetch(client, meta.namespace, meta.name)
    if booking.verdict.reason == CommitmentReason.REJECTED:
        if stored is None:
            await client.delete(BOOKINGS, booking)
        elif booking.status.accepted_spec:
            await _send(client, meta, booking.status.accepted_spec, booking)
    return view(booking)


async def _send(client: Client, meta: ObjectMeta, spec: BookingSpec, stored: Booking | None) -> Booking:
    try:
        if stored is None:
            return await client.create(BOOKINGS, Booking(meta, spec))
        patch = _merge_patch(msgspec.to_builtins(stored.spec), msgspec.to_builtins(spec))
        return await client.patch(BOOKINGS, stored, {"spec": patch})
    except RefusedError as error:
        if isinstance(error, ConflictError) and stored is None:
            raise InputError(f"NAME: there is a booking {meta.name} already") from error
        raise invalid_field(error) or error from None


def _merge_patch(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """A merge patch leaves a field that it does not name, at any depth, so those that go are set to null."""
    patch = dict.fromkeys(old) | new
    for name in old.keys() & new.keys():
        if isinstance(new[name], dict):
            patch[name] = _merge_patch(old[name], new[name])
    return patch
