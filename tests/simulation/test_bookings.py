"""A team that books out of its own quota."""

import asyncio
import json

import pytest

from moorage import clock
from moorage.api.meta import API, ObjectMeta, moment
from moorage.api.v1alpha1.bookings import BOOKINGS, BookedGpus, BookingSpec
from moorage.commitments.commands import own_bookings
from moorage.commitments.commands.bookings import CommitmentView
from moorage.kube.queries import ask
from tests.simulation.staging import pod, staged
from tests.support.builders import node
from tests.support.gangs import owed
from tests.support.promises import commitment

pytestmark = pytest.mark.slow

HOUR = 3600
ALLOWED = {"selfBooking": {"horizon": "1d"}}


async def with_fleet(stage, *teams):
    for name in ("vision", "audio"):
        await stage.world.cluster.namespace(name)
    await stage.create(node("a", 4, model="NVIDIA H100"), node("b", 4, model="NVIDIA L4"), *teams)
    return await stage.start()


async def book(stage, name, count, model="", *, start=None, hours=1):
    client = stage.world.cluster.client
    begins = clock.now() + (start or 0)
    spec = BookingSpec(BookedGpus(count, model), moment(begins + hours * HOUR), start and moment(begins))
    stored = await client.get(BOOKINGS, name, "vision")
    return await own_bookings.ask(client, ObjectMeta(name, "vision"), spec, stored, 60)


async def booked(stage):
    slots = await stage.world.cluster.list(API, "Reservation")
    return sum(slot["spec"]["gpus"]["count"] for slot in slots)


@pytest.mark.parametrize(
    ("teams", "hours", "why"),
    [
        ([], 1, "is in no Team"),
        ([owed("vision", 4)], 1, "may not book for itself"),
        ([owed("vision", 4, **ALLOWED)], 25, "may book 1d ahead"),
        ([owed("vision", 1, **ALLOWED)], 1, "more than its quota of 1"),
    ],
)
@staged
async def test_a_booking_that_is_not_allowed_is_refused_and_leaves_nothing(stage, teams, hours, why):
    await with_fleet(stage, *teams)

    answer = await book(stage, "deadline", 2, hours=hours)

    assert (answer.state, why in answer.message) == ("Rejected", True), answer.message
    await asyncio.sleep(5)
    for kind in ("Booking", "Commitment", "Reservation"):
        assert await stage.world.cluster.list(API, kind) == []


@staged
async def test_bookings_fit_the_quota_together_at_every_instant_and_by_model(stage):
    await with_fleet(stage, owed("vision", 4, models={"H100": 1}, **ALLOWED))

    at_once = await asyncio.gather(book(stage, "one", 3, "L4"), book(stage, "two", 3))

    assert sorted(answer.state for answer in at_once) == ["Accepted", "Rejected"]
    assert (await book(stage, "later", 3, "L4", start=2 * HOUR)).state == "Accepted"
    assert (await book(stage, "by-another-word", 2, "NVIDIA H100", start=4 * HOUR)).state == "Rejected"


@staged
async def test_a_booking_takes_back_lent_cards_and_a_refused_change_leaves_it_standing(stage):
    await with_fleet(stage, owed("vision", 2, **ALLOWED), owed("audio", 0))
    await stage.create(*(pod(f"lent{index}", namespace="audio", cards=1) for index in range(8)))
    await stage.bound("lent7", "audio")

    assert (await book(stage, "deadline", 2)).state == "Accepted"
    refused = await book(stage, "deadline", 3)
    await stage.create(pod("train", namespace="vision", cards=1))
    await stage.bound("train", "vision")
    await asyncio.sleep(5)

    assert refused.state == "Rejected" and "audio" not in json.dumps(refused.message)
    view = own_bookings.view(await own_bookings.fetch(stage.world.cluster.client, "vision", "deadline"))
    assert (view.state, view.accepted_spec.gpus.count, view.used) == ("Accepted", 2, {"gpus": "1"})
    assert (await book(stage, "deadline", 1)).state == "Accepted"
    assert await booked(stage) == 1


@staged
async def test_a_booking_outlasts_a_restart_and_one_deleted_meanwhile_gives_its_cards_back(stage):
    controller = await with_fleet(stage, owed("vision", 4, **ALLOWED))
    client = stage.world.cluster.client
    await book(stage, "kept", 1)
    await book(stage, "deleted", 2)

    controller.kill()
    await client.delete(BOOKINGS, await client.get(BOOKINGS, "deleted", "vision"))
    await stage.start()
    await asyncio.sleep(10)

    assert await booked(stage) == 1


@staged
async def test_an_administrator_s_commitments_are_safe_from_bookings_and_can_end_one(stage):
    await with_fleet(stage, owed("vision", 4, **ALLOWED), commitment("vision.taken", 1, "audio"))

    assert "Choose another name" in (await book(stage, "taken", 1)).message
    await book(stage, "mine", 2)
    await stage.delete(commitment("vision.mine", 2))
    await asyncio.sleep(10)

    booking = await own_bookings.fetch(stage.world.cluster.client, "vision", "mine")
    assert (booking.verdict.reason, await booked(stage)) == ("Cancelled", 1)


@staged
async def test_a_commitment_that_is_deleted_while_its_split_is_stored_stays_deleted(stage):
    whole = commitment("whole", 4, "vision")
    await with_fleet(stage, whole)
    await asyncio.sleep(5)

    async def kill_before_the_source_is_written(controller, request):
        if request.method == "PUT" and request.path.endswith("/commitments/whole"):
            stage.world.traps.clear()
            controller.kill()
            await asyncio.sleep(0)

    stage.world.traps.append(kill_before_the_source_is_written)
    await stage.create(commitment("part", 1, "vision", splitFrom="whole"))
    await stage.until(lambda: not stage.world.traps)
    await stage.delete(whole)
    await stage.start()
    await asyncio.sleep(10)

    left = await stage.world.cluster.list(API, "Commitment")
    assert ([one["metadata"]["name"] for one in left], await booked(stage)) == (["part"], 1)


@staged
async def test_a_booking_does_not_follow_its_namespace_into_a_team_with_less_quota(stage):
    await with_fleet(stage, owed("vision", 4, **ALLOWED), owed("audio", 1, **ALLOWED))
    await book(stage, "deadline", 4, hours=2)
    await stage.patch(owed("vision", 4), {"spec": {"namespaces": []}})
    await stage.patch(owed("audio", 1), {"spec": {"namespaces": ["audio", "vision"]}})
    await asyncio.sleep(5)

    answer = await book(stage, "deadline", 3)

    assert (answer.state, "Delete it" in answer.message) == ("Rejected", True), answer.message
    slots = await stage.world.cluster.list(API, "Reservation")
    assert {slot["spec"]["team"] for slot in slots} == {"vision"}


@staged
async def test_a_booking_that_has_lost_its_node_still_counts_towards_the_quota(stage):
    await with_fleet(stage, owed("vision", 4, **ALLOWED))
    await book(stage, "first", 3, "H100")
    await stage.delete(node("a"))
    await stage.restart()
    await asyncio.sleep(10)

    assert "more than its quota" in (await book(stage, "second", 2, "L4")).message
    assert (await book(stage, "second", 1, "L4")).state == "Accepted"


@staged
async def test_a_refused_change_of_model_is_taken_back_whole(stage):
    await with_fleet(stage, owed("vision", 2, **ALLOWED))
    await book(stage, "deadline", 2)

    assert (await book(stage, "deadline", 3, "L4")).state == "Rejected"

    booking = await own_bookings.fetch(stage.world.cluster.client, "vision", "deadline")
    assert booking.spec.gpus == BookedGpus(2)


@staged
async def test_a_dry_run_does_not_count_on_the_cards_of_a_commitment_that_has_its_name(stage):
    await with_fleet(stage, owed("vision", 4, **ALLOWED), commitment("vision.taken", 8, "audio"))
    await asyncio.sleep(5)
    trial = {"name": "taken", "spec": BookingSpec(BookedGpus(2), moment(clock.now() + HOUR))}

    answer = await ask(stage.world.cluster.client, "vision", "booking", trial, CommitmentView)

    assert (answer.state, "Choose another name" in answer.message) == ("Rejected", True)


@staged
async def test_a_booking_is_not_ready_once_its_namespace_has_left_the_team_that_has_its_cards(stage):
    vision = owed("vision", 4, **ALLOWED)
    await with_fleet(stage, vision)
    await book(stage, "deadline", 2)
    await asyncio.sleep(10)

    await stage.patch(vision, {"spec": {"namespaces": []}})
    await asyncio.sleep(5)

    booking = await own_bookings.fetch(stage.world.cluster.client, "vision", "deadline")
    assert (booking.verdict.status, booking.verdict.reason) == ("False", "TeamChanged")
