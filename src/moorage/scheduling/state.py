"""Follows each gang's pods and whatever defines it, and keeps the cycle told of its terms and its members."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from moorage.api.k8s.pods import Pod
from moorage.api.meta import Kind, Object
from moorage.api.operators import gangs, owners
from moorage.api.operators.gangs import AnyGroup, Convention
from moorage.api.operators.owners import DerivedGang
from moorage.api.v1alpha1.topologies import OTHERS_TOPOLOGIES, TOPOLOGIES
from moorage.containment import Listeners
from moorage.errors import InputError
from moorage.kube.cache import Unreadable
from moorage.placement.gangs.groups import Position
from moorage.placement.model.reasons import Reason, Refusal, refusal
from moorage.runtime.runtime import Runtime
from moorage.scheduling.decisions.gang_readers.draft import Draft, MemberTerms, member_terms_of
from moorage.scheduling.decisions.gang_readers.levels import Topologies, UnknownLevelError
from moorage.scheduling.decisions.gang_readers.terms import GangSources, read_gang
from moorage.scheduling.decisions.gangs import earlier_runs
from moorage.scheduling.decisions.intake import controller_of
from moorage.scheduling.settings import SchedulingSettings


@dataclass(eq=False)
class _Gang:
    key: str
    pods: dict[str, Pod] = field(default_factory=dict)
    """By UID, whatever their state."""
    member_terms: Counter[MemberTerms] = field(default_factory=Counter)
    unfinished: Counter[str] = field(default_factory=Counter)
    """How many pods of each controller have not ended."""
    succeeded: set[str] = field(default_factory=set)
    of_earlier_runs: set[str] = field(default_factory=set)
    draft: Draft | None = None

    @property
    def source(self) -> Convention | DerivedGang:
        return min((terms.source for terms in self.member_terms), key=str)

    def count(self, pod: Pod, sign: int) -> None:
        _add(self.member_terms, member_terms_of(pod), sign)
        if not pod.ended:
            _add(self.unfinished, controller_of(pod), sign)
        self.succeeded.discard(pod.metadata.uid)
        if sign > 0 and pod.status.phase == "Succeeded":
            self.succeeded.add(pod.metadata.uid)

    def gist(self) -> object:
        """All that its terms depend on, of its pods."""
        return set(self.member_terms), len(self.succeeded)


def _add(counter: Counter[Any], key: object, change: int) -> None:
    counter[key] += change
    if not counter[key]:
        del counter[key]


class SchedulingState:
    def __init__(self, runtime: Runtime, settings: SchedulingSettings) -> None:
        self.members: dict[str, dict[str, Pod]] = {}
        """By gang and UID, whatever their state."""
        self.listeners = Listeners[[str]]()
        """Told the key of a gang whose definition or members have changed."""
        self._runtime = runtime
        self._settings = settings
        self._tracker = runtime.cycle.gangs
        self._gangs: dict[str, _Gang] = {}
        self._of_owner: dict[tuple[Kind[Any], str], set[str]] = {}
        self._topologies = Topologies({}, {})

        kinds = (*gangs.GROUP_KINDS, *(owners.OWNER_KINDS if settings.gangs_from_owners else ()))
        self.informers = {kind: runtime.informer(kind, optional=True) for kind in kinds}
        for kind, informer in self.informers.items():
            informer.subscribe(partial(self._on_definition, kind), partial(self._on_unreadable, kind))
        topology_kinds: tuple[Kind[Any], ...] = (TOPOLOGIES, *OTHERS_TOPOLOGIES)
        for topology_kind in topology_kinds:
            runtime.informer(topology_kind, optional=True).subscribe(self._on_topology)
        runtime.pods.subscribe(self._on_pod)

    def group(self, key: str) -> tuple[Kind[AnyGroup], AnyGroup] | None:
        """The gang's PodGroup, if it has one."""
        source = self._gangs[key].source if key in self._gangs else None
        for kind in source.kinds if isinstance(source, Convention) else ():
            if group := self.informers[kind].get(key):
                return kind, group
        return None

    def current_members(self, key: str) -> list[Pod]:
        """Without those of an earlier run that named the same PodGroup."""
        gang = self._gangs.get(key)
        return [pod for uid, pod in gang.pods.items() if uid not in gang.of_earlier_runs] if gang else []

    def absentees(self, key: str, scheduler_names: Collection[str]) -> Iterator[str]:
        """Why members that exist do not count towards the minimum."""
        for pod in self.members.get(key, {}).values():
            spec = pod.spec
            if not pod.unbound:
                continue
            if spec.scheduler_name not in scheduler_names:
                yield f"{pod.key} waits for {spec.scheduler_name}, and does not count: set its schedulerName."
            elif spec.scheduling_gates:
                yield f"{pod.key} does not count until its gate {spec.scheduling_gates[0].name} is removed."

    def _on_topology(self, *_: Object | None) -> None:
        def levels_in(*kinds: Kind[Any]) -> dict[str, tuple[str, ...]]:
            informers = map(self._runtime.informer, reversed(kinds))
            return {name: one.spec.labels for informer in informers for name, one in informer.items.items()}

        self._topologies = Topologies(levels_in(TOPOLOGIES), levels_in(*OTHERS_TOPOLOGIES))
        self._runtime.engine.listers.topologies = self._topologies.in_order
        for gang in self._gangs.values():
            self._define(gang, relocate=True)

    def _on_definition(self, kind: Kind[Any], old: Any, new: Any) -> None:
        has_changed = not (old and new) or (old.spec, old.metadata.annotations, old.metadata.labels) != (
            new.spec,
            new.metadata.annotations,
            new.metadata.labels,
        )
        self._redefine(kind, (new or old).key, relocate=has_changed)

    def _on_unreadable(self, kind: Kind[Any], key: str, _: Unreadable | None) -> None:
        self._redefine(kind, key, relocate=True)

    def _redefine(self, kind: Kind[Any], key: str, *, relocate: bool) -> None:
        for gang_key in [key] if kind in gangs.GROUP_KINDS else self._of_owner.get((kind, key), ()):
            if gang := self._gangs.get(gang_key):
                self._define(gang, relocate=relocate)
            self.listeners.notify(gang_key)

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        before = self._runtime.gang_of(old) if old else ""
        after = self._runtime.gang_of(new) if new else ""
        if before and before != after:
            self._update(self._gangs[before], old, None)
        if new and after:
            self._update(self._open(after, new), old if before == after else None, new)

    def _open(self, key: str, pod: Pod) -> _Gang:
        if key not in self._gangs:
            gang = self._gangs[key] = _Gang(key)
            self.members[key] = gang.pods
            if owner := _owner_of(pod):
                self._of_owner.setdefault(owner, set()).add(key)
        return self._gangs[key]

    def _close(self, gang: _Gang, last: Pod) -> None:
        del self._gangs[gang.key], self.members[gang.key]
        self._tracker.define(gang.key, None)
        if owner := _owner_of(last):
            self._of_owner[owner].discard(gang.key)
            if not self._of_owner[owner]:
                del self._of_owner[owner]

    def _update(self, gang: _Gang, old: Pod | None, new: Pod | None) -> None:
        gist = gang.gist()
        controllers = set(gang.unfinished)
        if old:
            gang.count(old, -1)
        if new:
            gang.count(new, 1)
            gang.pods[new.metadata.uid] = new
        elif old:
            del gang.pods[old.metadata.uid]
            self._tracker.settle(gang.key, old.metadata.uid, None)

        if old and not gang.pods:
            self._close(gang, old)
        elif gist != gang.gist():
            self._define(gang, relocate=False)
        is_listed_late = new and new.ended and not old
        if gang.pods and (controllers != gang.unfinished.keys() or is_listed_late):
            self._set_earlier_runs_aside(gang)
        if new:
            self._settle(gang, new)
        self.listeners.notify(gang.key)

    def _set_earlier_runs_aside(self, gang: _Gang) -> None:
        is_reused = gang.draft and gang.succeeded and gang.unfinished and isinstance(gang.source, Convention)
        earlier = set()
        if is_reused:
            # A run stays earlier while its pods are deleted one by one.
            earlier = {uid for uid in gang.of_earlier_runs if uid in gang.pods}
            others = (pod for uid, pod in gang.pods.items() if uid not in earlier)
            earlier |= earlier_runs(others, gang.unfinished, self._tracker.size(gang.key))
        changed = earlier ^ gang.of_earlier_runs
        gang.of_earlier_runs = earlier
        for uid in changed & gang.pods.keys():
            self._settle(gang, gang.pods[uid])

    def _settle(self, gang: _Gang, pod: Pod) -> None:
        uid = pod.metadata.uid
        position = gang.draft.locate(pod) if gang.draft else Position()
        succeeded = uid in gang.succeeded and uid not in gang.of_earlier_runs
        self._tracker.settle(gang.key, uid, position, succeeded=succeeded)

    def _define(self, gang: _Gang, *, relocate: bool) -> None:
        """With `relocate`, its members' places may have changed although its terms have not."""
        found = self._read(gang)
        before = gang.draft
        gang.draft = found if isinstance(found, Draft) else None
        self._tracker.define(gang.key, found.terms if isinstance(found, Draft) else found)
        has_new_groups = (
            not (before and gang.draft) or before.terms.root.children != gang.draft.terms.root.children
        )
        if relocate or (gang.draft and has_new_groups):
            self._set_earlier_runs_aside(gang)
            for pod in gang.pods.values():
                self._settle(gang, pod)

    def _read(self, gang: _Gang) -> Draft | Refusal:
        source = gang.source
        if isinstance(source, DerivedGang):
            definition: Object | Refusal | None = self._find_owner(gang, source)
        else:
            definition = self._find_group(gang, source)
        if isinstance(definition, Refusal):
            return definition
        sources = GangSources(source, gang.member_terms, definition, len(gang.succeeded))
        try:
            return read_gang(sources, self._topologies, self._settings.gpu_defaults)
        except UnknownLevelError as error:
            return refusal(Reason.UNKNOWN_LEVEL, f"gang {gang.key}: {error}")
        except InputError as error:
            return refusal(Reason.GANG_INVALID, f"gang {gang.key}: {error}")

    def _find_group(self, gang: _Gang, convention: Convention) -> AnyGroup | Refusal | None:
        """None if its pods give the minimum themselves."""
        for kind in convention.kinds:
            if unreadable := self.informers[kind].unreadable.get(gang.key):
                return refusal(Reason.GANG_INVALID, f"PodGroup {gang.key}: {unreadable.why}")
        if found := self.group(gang.key):
            return found[1]
        if not convention.kinds or any(
            convention.minimum_key in dict(one.notes) for one in gang.member_terms
        ):
            return None
        where = f"{gang.key} in {convention.kinds[0].api_version}"
        return refusal(
            Reason.GANG_MISSING, f"there is no PodGroup {where}. Create it, or remove {convention.name_key}."
        )

    def _find_owner(self, gang: _Gang, derived: DerivedGang) -> Object | Refusal:
        key = f"{gang.key.partition('/')[0]}/{derived.owner}"
        informer = self.informers[derived.kind]
        owner: Object | None = informer.get(key)
        if unreadable := informer.unreadable.get(key):
            why = unreadable.why
        elif owner is None or derived.uid not in ("", owner.metadata.uid):
            why = f"it is not in {derived.kind.api_version}"
        else:
            return owner
        fix = f'To start its pods one by one, annotate them {owners.GANG}: "false".'
        return refusal(Reason.OWNER_UNREADABLE, f"its {derived.kind.name} {key} cannot be read: {why}. {fix}")


def _owner_of(pod: Pod) -> tuple[Kind[Any], str] | None:
    source = member_terms_of(pod).source
    if isinstance(source, DerivedGang):
        return source.kind, f"{pod.metadata.namespace}/{source.owner}"
    return None
