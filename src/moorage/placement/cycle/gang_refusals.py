"""Why a gang waits, in words that name the level and the member that are in the way."""

from moorage.api.operators.closeness import MIX_MODELS
from moorage.ledger.ledger import Ledger
from moorage.placement.engine.engine import Engine
from moorage.placement.gangs.assignment import Assigner
from moorage.placement.gangs.groups import all_groups
from moorage.placement.gangs.layout import Layout, Part, as_parts
from moorage.placement.gangs.min_resources import beyond_the_fleet
from moorage.placement.gangs.room import AnyView, batches_of
from moorage.placement.gangs.scopes import as_written, model_choices
from moorage.placement.model.reasons import Reason, Refusal, refusal
from moorage.placement.packing.table import CapacityView
from moorage.placement.queue.waiting import Waiting


class GangRefusals:
    def __init__(self, ledger: Ledger, engine: Engine, assigner: Assigner, work: Waiting) -> None:
        self._ledger = ledger
        self._engine = engine
        self._assigner = assigner
        self._work = work
        self._pod_set = assigner.pod_set
        self._members = assigner.pod_set.choices[-1]

    def too_large(self) -> Refusal:
        """For a gang that would not fit an empty fleet."""
        for group in all_groups(self._pod_set.terms.root):
            if (
                group.required
                and not self._engine.listers.columns.domains(self._ledger, group.required).codes.any()
            ):
                why = f"gang {self._work.owner} must be in one {group.required}, and no node has that label"
                return refusal(Reason.UNKNOWN_LEVEL, f"{Reason.UNKNOWN_LEVEL}: {why}")
        why = self._misfit() or beyond_the_fleet(self._ledger, self._pod_set)
        if not why:
            exactly = self._in_the_way(CapacityView.EMPTY)
            why = "it would not fit even an empty fleet" + (f": {exactly}" if exactly else "")
        return refusal(Reason.GANG_TOO_LARGE, f"{Reason.GANG_TOO_LARGE}: {self._named()}, and {why}")

    def no_room(self, cause: Refusal | None) -> Refusal:
        """`cause` is why the last try failed, if there was one."""
        budget = self._assigner.budget
        if budget.is_spent:
            why = f"the search for a place for each was given up after {budget.limit} tries. There may be one"
            return refusal(
                Reason.GANG_SEARCH_LIMIT, f"{Reason.GANG_SEARCH_LIMIT}: {self._named()}, and {why}"
            )
        note = f"{Reason.GANG_NO_ROOM}: {self._named()}, and there is not that much room"
        if cause and cause.member:
            note += f" for {cause.member}"
        exactly = cause or self._in_the_way(None)
        return refusal(Reason.GANG_NO_ROOM, f"{note}: {exactly}" if exactly else note)

    def _named(self) -> str:
        root = self._pod_set.terms.root
        level = root.preferred if self._assigner.insists else root.required
        count = len(self._pod_set.choices[0])
        more = " more" if self._pod_set.running else ""
        members = f"{count}{more} members at once" if count > 1 else f"1{more} member"
        return f"gang {self._work.owner} needs {members}" + (f", in one {level}" if level else "")

    def _misfit(self) -> str:
        room = self._assigner.room(CapacityView.EMPTY)
        for batch in batches_of(member.request for member in self._members):
            if not room.most(batch.request).any():
                member = next(one for one in self._members if one.request is batch.request)
                why = self._engine.place(self._ledger, member.request)
                return f"{member.owner} fits no node, even an empty one: {why}"
        return ""

    def _in_the_way(self, capacity_view: AnyView) -> str:
        """The level or the model, if either is. Mixing models is advised only where it would help."""
        room = self._assigner.room(capacity_view)
        whole = as_written(self._members)
        root = as_parts(self._pod_set, self._members)
        if why := _level_in_the_way(self._assigner.layout(room, whole), root):
            return why
        if any(room.most(one.request).sum() < one.size for one in batches_of(whole.requests.values())):
            return ""
        scopes = model_choices(room, self._pod_set, whole)
        if all(_level_in_the_way(self._assigner.layout(room, scope), root) for scope in scopes):
            fix = f'To mix models, annotate it {MIX_MODELS}: "true"'
            return f"no one model has room for all equal members. {fix}"
        return ""


def _level_in_the_way(layout: Layout, part: Part) -> str:
    level = part.group.required
    if level and not layout.domains(part, level, most=1):
        if layout.is_running(part):
            why = f"the {level} that it runs in is too full"
        else:
            why = f"the roomiest {level} has room for {layout.most_in_one_domain(part, level)}"
        if not part.path:
            return why
        return f"its group {'/'.join(part.path)} needs {len(part.members)} in one {level}, and {why}"

    largest = max(part.children.values(), key=lambda child: len(child.members), default=None)
    if largest is None or layout.has_room_for_children(part):
        return ""
    too_few = f"too few of {largest.group.required} have room for a group of {len(largest.members)}"
    return _level_in_the_way(layout, largest) or (too_few if largest.group.required else "")
