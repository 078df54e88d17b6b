"""From the flags of `moorage team create` and `set` to a Team's spec, and what that changes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from moorage.api import durations
from moorage.api.v1alpha1.teams import Period, Team, TeamSpec
from moorage.errors import InputError, quoted, some
from moorage.ledger.allowances import Allowance
from moorage.ledger.team_tree import TeamTree
from moorage.teams.decisions.status import allowance

Patch = dict[str, Any]


class TeamFlags(NamedTuple):
    """None leaves a field as it is."""

    weight: str | None = None
    limits: list[str] | None = None
    budget: str | None = None
    parent: str | None = None
    quotas: list[str] | None = None
    min_runtime: str | None = None
    preempt_within_team: bool | None = None
    self_booking: str | None = None

    def as_patch(self) -> Patch:
        """A merge patch of the spec. Raises InputError."""
        spec: Patch = {}
        if self.weight is not None:
            spec["weight"] = _number("--weight", self.weight)
            if not spec["weight"]:
                raise InputError("--weight must be above 0")
        if self.limits:
            spec["limit"] = _gpus("--limit", self.limits)
        if self.quotas:
            spec["quota"] = _gpus("--quota", self.quotas)
        if self.budget is not None:
            spec["budget"] = _budget(self.budget)
        if self.parent is not None:
            spec["parent"] = None if _is_none(self.parent) else self.parent
        if self.min_runtime is not None:
            spec["minRuntime"] = (
                None if _is_none(self.min_runtime) else _duration("--min-runtime", self.min_runtime)
            )
        if self.preempt_within_team is not None:
            spec["preemptWithinTeam"] = self.preempt_within_team
        if self.self_booking is not None:
            spec["selfBooking"] = _self_booking(self.self_booking)
        return spec


def listed(texts: Sequence[str] | None) -> list[str]:
    """A flag that may be repeated, or hold a comma list."""
    return list(dict.fromkeys(part.strip() for text in texts or () for part in text.split(",")))


def edited_namespaces(team: Team, replacement: list[str], added: list[str], removed: list[str]) -> list[str]:
    namespaces = replacement or list(team.spec.namespaces)
    for name in removed:
        if name not in namespaces:
            raise InputError(f"--remove-namespace: team {team.key} has no namespace {quoted(name)}")
    return [name for name in dict.fromkeys(namespaces + added) if name not in removed]


def refuse_clashes(name: str, spec: Patch, teams: list[Team]) -> None:
    """Raises InputError if the patch would share a namespace, or break the tree."""
    others = [team for team in teams if team.key != name]
    for other in others:
        if both := set(spec.get("namespaces", ())) & set(other.spec.namespaces):
            raise InputError(f"namespace {min(both)} is in the team {other.key}. Take it out of that first.")
    if spec.get("namespaces") and (children := children_of(name, teams)):
        raise InputError(f"team {name} is the parent of {some(children)}, so it can have no namespaces")
    if parent := spec.get("parent"):
        _refuse_parent(name, parent, others)


def children_of(name: str, teams: list[Team]) -> list[str]:
    return sorted(team.key for team in teams if team.spec.parent == name and team.key != name)


def changes(before: TeamSpec, after: TeamSpec) -> Iterator[str]:
    """A line for each field that differs."""
    old, new = _fields(before), _fields(after)
    for path in sorted(old.keys() | new.keys()):
        if old.get(path) != new.get(path):
            yield f"{path}: {old.get(path, 'none')} -> {new.get(path, 'none')}"


def _refuse_parent(name: str, parent: str, others: list[Team]) -> None:
    allowances = {team.key: allowance(team) for team in others}
    allowances[name] = Allowance(parent=parent)
    if problem := TeamTree(allowances, ()).problems.get(name):
        raise InputError(f"--parent: {problem.message}")
    if namespaces := next(team.spec.namespaces for team in others if team.key == parent):
        raise InputError(
            f"--parent: a team with children has no namespaces, and {parent} has {some(namespaces)}. "
            f"Take them out with: moorage team set {parent} --remove-namespace {','.join(namespaces)}"
        )


def _fields(spec: TeamSpec) -> dict[str, str]:
    return dict(_leaves("", {"weight": spec.weight} | msgspec.to_builtins(spec)))


def _leaves(path: str, value: object) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _leaves(f"{path}.{key}".removeprefix("."), inner)
    elif isinstance(value, tuple | list):
        yield path, ",".join(value) or "none"
    elif isinstance(value, bool):
        yield path, str(value).lower()
    else:
        yield path, f"{value:g}" if isinstance(value, float) else str(value)


def _gpus(option: str, texts: list[str]) -> Patch:
    amounts: Patch = {}
    for text in texts:
        model, _, gpus = text.rpartition("=")
        if model:
            amounts.setdefault("models", {})[model] = _number(option, gpus)
        else:
            amounts["gpus"] = _number(option, gpus)
    return amounts


def _budget(text: str) -> Patch | None:
    hours, _, period = text.partition("/")
    if period not in ("", *Period):
        raise InputError(f"--budget: {quoted(period)} is not one of {', '.join(Period)}")
    amount = _number("--budget", hours)
    return None if amount is None else {"gpuHours": amount, "period": period or Period.MONTH}


def _self_booking(text: str) -> Patch | None:
    return None if _is_none(text) else {"horizon": _duration("--self-booking", text)}


def _duration(flag: str, text: str) -> str:
    try:
        durations.seconds(text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from error
    return text


def _is_none(text: str) -> bool:
    return text.strip().lower() == "none"


def _number(option: str, text: str) -> float | None:
    if _is_none(text):
        return None
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise InputError(f"{option}: {quoted(text)} is not a number from 0 up")
    return number
