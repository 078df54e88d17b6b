"""How a Function gets from the version that serves to the one that its spec declares. Pure.

A new version is on trial until it has run. Then it takes over, and all older ones end. If it cannot start,
the newest one that can is tried, so any sequence of edits ends on the last one that starts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from moorage.api.v1alpha1.functions import Stage


@dataclass(frozen=True)
class Candidate:
    """A deployed version that was made from the spec."""

    name: str
    stage: Stage | None
    has_run: bool = False
    is_up: bool = False
    """It has its minimum of ready instances, and at least one."""
    ready: int = 0
    fault: str = ""
    """Why it is taken to be unable to start."""
    warning: str = ""
    """What will be a fault if it lasts."""
    no_room: str = ""
    """Why an instance of it cannot be placed."""
    is_rented: bool = False
    """It bursts, so an instance of it may cost money."""


@dataclass
class UpdateStep:
    stages: dict[str, Stage | None] = field(default_factory=dict)
    """In the order in which to write them, so that some version takes calls at every moment."""
    end: list[str] = field(default_factory=list)
    serving: str = ""
    """The newest version that has taken over. Those in `end` wait until it takes calls."""


class Stuck(NamedTuple):
    reason: str
    message: str


def next_step(
    newest_first: Sequence[Candidate],
    *,
    recreate: bool,
    others_serve: bool = False,
    others_are_warm: bool = False,
) -> UpdateStep:
    """The others are the versions with a weight in `traffic`, which take calls meanwhile.

    The serving version is the newest that has taken over. The next is the newest after it that has not
    failed. Each version follows the first row that fits it.

    | A version that                                    | Becomes   |
    |---------------------------------------------------|-----------|
    | is older than the serving one                     | ended     |
    | is serving, and must make way for the next        | Standby   |
    | is serving                                        | no stage  |
    | is next, and can start beside one that has calls  | Trial     |
    | is next                                           | Probation |
    | has not failed                                    | Standby   |
    | is the best of those that failed, and none serves | Probation |
    | is the newest, on a trial that costs nothing      | Trial     |
    | has failed                                        | Failed    |
    """
    step = UpdateStep()
    serving = next((one for one in newest_first if _has_taken_over(one)), None)
    newer = list(newest_first)
    if serving:
        place = newer.index(serving)
        step.serving = serving.name
        step.end = [one.name for one in newer[place + 1 :]]
        newer = newer[:place]
    # A version that holds a card without starting must not keep it from the one that has the calls.
    card_is_wanted = bool(serving and serving.no_room and not serving.ready)
    untried = [one for one in newer if not _has_failed(one, card_is_wanted=card_is_wanted)]
    makes_way = False

    if untried:
        successor = untried[0]
        makes_way = serving is None or recreate or not _is_worth_keeping(serving, successor)
        beside_others = others_serve and (others_are_warm or not successor.is_rented)
        step.stages[successor.name] = Stage.TRIAL if beside_others or not makes_way else Stage.PROBATION
    elif newer and not (serving or others_serve):
        last_resort = next((one for one in newer if one.has_run), newer[0])
        step.stages[last_resort.name] = Stage.PROBATION
    elif newer and newer[0].stage is Stage.TRIAL and not (card_is_wanted or newer[0].is_rented):
        # It is in nobody's way, and its image may yet be pushed.
        step.stages[newer[0].name] = Stage.TRIAL
    if serving:
        step.stages[serving.name] = Stage.STANDBY if makes_way else None
    for one in newer:
        step.stages.setdefault(one.name, Stage.STANDBY if one in untried else Stage.FAILED)
    return step


def _has_taken_over(one: Candidate) -> bool:
    return one.stage is None or (one.stage in (Stage.TRIAL, Stage.PROBATION) and one.is_up)


def _has_failed(one: Candidate, *, card_is_wanted: bool) -> bool:
    if one.stage in (Stage.TRIAL, Stage.PROBATION):
        return bool(one.fault or (one.warning and card_is_wanted))
    return one.stage is Stage.FAILED


def _is_worth_keeping(serving: Candidate, successor: Candidate) -> bool:
    """With nothing warm, the trial of a cloud version would rent a machine that no call has asked for."""
    return serving.ready > 0 or (serving.has_run and not serving.fault and not successor.is_rented)


def why_stuck(latest: Candidate, older: Sequence[Candidate]) -> Stuck | None:
    """None while the latest version serves, or only needs time."""
    taking_calls = [one for one in older if one.stage in (None, Stage.PROBATION)]
    meanwhile = "".join(f" Calls go to {one.name}." for one in taking_calls[:1])
    cause = latest.fault or latest.warning
    if latest.stage is None or latest.is_up:
        return None
    if latest.stage is Stage.FAILED:
        again = "Edit the Function, or try it again with moorage function deploy."
        return Stuck(
            "UpdateFailed", f"{latest.name} did not start{cause and ': '}{cause}.{meanwhile} {again}"
        )
    if cause:
        return Stuck("UpdateStuck", f"{latest.name} does not start: {cause}.{meanwhile}")
    if latest.no_room and latest.stage is Stage.TRIAL:
        return Stuck(
            "NeedsSpareCard",
            f"{latest.name} needs a spare card to start beside the old version: {latest.no_room.rstrip('.')}."
            f"{meanwhile} To replace that in place, set update.strategy: Recreate.",
        )
    return None
