"""What `moorage commit` does. It writes Commitments, and the controller answers; a dry run needs none."""

import asyncio
import re
from datetime import datetime

import msgspec

from moorage import clock
from moorage.api.fields import READY
from moorage.api.meta import ObjectMeta, find_condition
from moorage.api.v1alpha1.commitments import (
    COMMITMENTS,
    GUARANTEED,
    LONGEST_NAME,
    Alternatives,
    Commitment,
    CommitmentReason,
    CommitmentSpec,
)
from moorage.api.v1alpha1.pipelines import Decision
from moorage.api.v1alpha1.reservations import RESERVATIONS, Reservation, ReservationSpec
from moorage.commitments.claims import is_placed
from moorage.commitments.decisions.draft import RejectionError
from moorage.commitments.decisions.plan import check_names, desired_specs, plan, undecided
from moorage.commitments.state import CommitmentsState
from moorage.errors import InputError, MoorageError, quoted
from moorage.kube.client import Client
from moorage.kube.errors import ConflictError, RefusedError
from moorage.placement.model.pausable import Steps

_NAME = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")


class SlotView(msgspec.Struct, rename="camel"):
    name: str
    host: str
    gpus: int
    cards: list[str]
    resources: dict[str, int | str]
    state: str = ""
    decisions: tuple[Decision, ...] = ()


class CommitmentView(msgspec.Struct, rename="camel"):
    """A commitment as the command line shows it."""

    name: str
    spec: CommitmentSpec
    state: str
    message: str = ""
    accepted_spec: CommitmentSpec | None = None
    guaranteed: bool = False
    caveat: str = ""
    short: int = 0
    used: dict[str, str] = {}
    users: tuple[str, ...] = ()
    earliest_start: datetime | None = None
    largest_count: int | None = None
    slots: list[SlotView] = []
    dry_run: bool = False


def checked_name(name: str) -> str:
    if len(name) > LONGEST_NAME or not _NAME.fullmatch(name):
        raise InputError(
            f"NAME: {quoted(name)} is not up to {LONGEST_NAME} lower-case letters, digits, dashes and dots"
        )
    return name


def _slot(name: str, spec: ReservationSpec) -> SlotView:
    host, cards = spec.target_host if is_placed(spec) else "", [card.id for card in spec.cards]
    return SlotView(name, host, spec.gpus.count if spec.gpus else 0, cards, spec.resources)


def slot_view(stored: Reservation) -> SlotView:
    ready = find_condition(stored.status.conditions, READY)
    state = ready.reason if ready else ""
    return msgspec.structs.replace(
        _slot(stored.key, stored.spec), state=state, decisions=stored.status.decisions
    )


def view(commitment: Commitment, slots: list[Reservation]) -> CommitmentView:
    status, verdict = commitment.status, commitment.verdict
    firm, instead = find_condition(status.conditions, GUARANTEED), status.alternatives or Alternatives()
    return CommitmentView(
        commitment.key,
        commitment.spec,
        verdict.reason if verdict else "Undecided",
        verdict.message if verdict else "",
        status.accepted_spec,
        bool(firm and firm.status == "True"),
        firm.message if firm else "",
        status.short,
        status.used_resources,
        status.assigned_instances,
        instead.earliest_start,
        instead.largest_count,
        [slot_view(slot) for slot in sorted(slots, key=lambda slot: (len(slot.key), slot.key))],
    )


async def views(client: Client) -> list[CommitmentView]:
    slots: dict[str, list[Reservation]] = {}
    for slot in await client.list(RESERVATIONS):
        slots.setdefault(slot.spec.commitment, []).append(slot)
    return [view(commitment, slots.get(commitment.key, [])) for commitment in await client.list(COMMITMENTS)]


async def with_slots(client: Client, commitment: Commitment) -> CommitmentView:
    slots = await client.list(RESERVATIONS)
    return view(commitment, [slot for slot in slots if slot.spec.commitment == commitment.key])


async def fetch(client: Client, name: str) -> Commitment:
    if commitment := await client.get(COMMITMENTS, checked_name(name)):
        return commitment
    raise MoorageError(f"there is no commitment {name}. See: moorage commit list")


def invalid_field(error: RefusedError) -> InputError | None:
    """If the API server has refused a field: just what it says of that."""
    if error.code not in (400, 422):
        return None
    why = str(error).partition("is invalid: ")[2] or str(error)
    return InputError(why.replace('Invalid value: "object": ', ""))


async def _send(
    client: Client, name: str, spec: CommitmentSpec, stored: Commitment | None, *, dry: bool
) -> Commitment:
    meta = stored.metadata if stored else ObjectMeta(name=name)
    body = {"apiVersion": COMMITMENTS.api_version, "kind": COMMITMENTS.name, "metadata": meta, "spec": spec}
    method, path = ("PUT", COMMITMENTS.path(name=name)) if stored else ("POST", COMMITMENTS.path())
    try:
        reply = await client.call(method, path, body, params={"dryRun": "All"} if dry else None)
    except RefusedError as error:
        if invalid := invalid_field(error):
            raise invalid from error
        if isinstance(error, ConflictError) and stored is None:
            raise InputError(f"NAME: there is a commitment {name} already") from error
        if isinstance(error, ConflictError) and (latest := await fetch(client, name)).spec == (
            stored and stored.spec
        ):
            # Only its status has changed.
            return await _send(client, name, spec, latest, dry=dry)
        raise
    return msgspec.json.decode(reply, type=Commitment)


async def check(
    client: Client, state: CommitmentsState, name: str, spec: CommitmentSpec, stored: Commitment | None
) -> None:
    """Raises InputError, naming the field, for what could never be accepted. Nothing is stored."""
    await _send(client, name, spec, stored, dry=True)
    check_names(state, name, spec)
    desired_specs(state, name, spec)


def dry_run(state: CommitmentsState, name: str, spec: CommitmentSpec) -> Steps[CommitmentView]:
    """What the controller would answer now."""
    try:
        draft = (yield from plan(state, desired_specs(state, name, spec))).draft
    except RejectionError as error:
        instead = error.alternatives or Alternatives()
        refused = CommitmentView(name, spec, CommitmentReason.REJECTED, str(error), dry_run=True)
        return msgspec.structs.replace(
            refused, earliest_start=instead.earliest_start, largest_count=instead.largest_count
        )
    slots = [_slot(*item) for item in draft.slots_of(name).items()]
    return CommitmentView(
        name, spec, CommitmentReason.ACCEPTED, accepted_spec=spec, slots=slots, dry_run=True
    )


async def ask(
    client: Client, name: str, spec: CommitmentSpec, stored: Commitment | None, seconds: float
) -> CommitmentView:
    """Store a spec and wait for the answer. A spec that is rejected is taken back."""
    if (
        stored
        and stored.spec == spec
        and stored.verdict
        and stored.verdict.reason == CommitmentReason.REJECTED
    ):
        # Storing an equal spec makes no new generation, so the old answer would pass for today's.
        if stored.status.accepted_spec is None:
            raise MoorageError(
                f"{name} was rejected with this very spec, and is not tried again. "
                f"To ask anew, run `moorage commit delete {name}` and create it again."
            )
        stored = await _send(client, name, stored.status.accepted_spec, stored, dry=False)
    commitment, deadline = await _send(client, name, spec, stored, dry=False), clock.monotonic() + seconds
    while undecided(commitment) or commitment.verdict is None:
        if clock.monotonic() > deadline:
            raise MoorageError(
                f"no controller answered in {seconds:g} s. The request stands. See: moorage commit list"
            )
        await asyncio.sleep(0.1)
        commitment = await fetch(client, name)
    answer = await with_slots(client, commitment)
    if answer.state == CommitmentReason.REJECTED:
        if stored is None:
            await client.delete(COMMITMENTS, commitment)
        elif commitment.status.accepted_spec:
            await _send(client, name, commitment.status.accepted_spec, commitment, dry=False)
    return answer
