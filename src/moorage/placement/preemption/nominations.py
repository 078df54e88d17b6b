"""Work whose room is chosen, and that waits for its victims to end.

A nomination is a hold for each pod, so nobody else takes the room, and it names its victims.
It is never bound as it stands: once the victims are gone, its pods are decided afresh on those hosts.
"""

from collections import Counter
from collections.abc import Iterable, KeysView, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from moorage.containment import Listeners
from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import ALWAYS, Claim, Owner, Preemptibility, Window
from moorage.ledger.ledger import Change, Ledger
from moorage.placement.model.pausable import Steps
from moorage.placement.model.reasons import Reason, Refusal, refusal
from moorage.placement.plugins.node_affinity import suits
from moorage.placement.preemption.candidates import Candidate
from moorage.placement.preemption.evictions import Grounds
from moorage.placement.queue.queue import Queue
from moorage.placement.queue.waiting import Waiting
from moorage.placement.sources.pods import NOMINATION, nomination_id, slot_name

_MOST_NAMED = 3


class MemberFit(NamedTuple):
    member: Waiting
    candidate: Candidate


@dataclass(eq=False)
class Nomination:
    work: Waiting
    member_fits: Sequence[MemberFit]
    holds: list[Claim]
    """One for each member, in order; then an empty one on each other host where a victim runs."""
    refusal: Refusal
    preempted: list[str]
    """The victims to evict. Those that borrow a slot are sent away by whoever keeps slots."""
    grounds: Grounds

    @property
    def hosts(self) -> dict[str, str]:
        """By member."""
        return {
            member_fit.member.id: member_fit.candidate.placement.host.name for member_fit in self.member_fits
        }


class Nominations:
    def __init__(self, ledger: Ledger, queue: Queue) -> None:
        self.by_work: dict[str, Nomination] = {}
        self.listeners = Listeners[[str]]()
        """Told the id of work that has been nominated."""
        self._ledger, self._queue = ledger, queue
        self._on_host: dict[str, set[str]] = {}
        self._work_of: dict[str, str] = {}
        self._changed: set[str] = set()
        self._woken: dict[str, None] = {}
        self._doomed: Counter[str] = Counter()
        ledger.listeners.append(self._note)

    def doomed(self) -> KeysView[str]:
        """The victims of every nomination. The view follows later changes."""
        return self._doomed.keys()

    def add(self, work: Waiting, member_fits: Sequence[MemberFit], grounds: Grounds) -> Refusal:
        holds = [self._hold(member_fit) for member_fit in member_fits]
        victims = [
            victim for member_fit in member_fits for victim in member_fit.candidate.victims if victim.running
        ]
        elsewhere: dict[str, list[str]] = {}
        for hold, member_fit in zip(holds, member_fits, strict=True):
            for victim in member_fit.candidate.victims:
                if victim.running and victim.host != hold.host:
                    elsewhere.setdefault(victim.host, []).append(victim.id)
        owner = holds[0].owner
        holds += (
            Claim(f"nomination/{work.id}@{host}", owner, host, Amounts(), running=False, displaces=tuple(ids))
            for host, ids in elsewhere.items()
        )
        for hold in holds:
            self._ledger.put(hold)
            self._on_host.setdefault(hold.host, set()).add(work.id)
            self._work_of[hold.id] = work.id
            self._doomed.update(hold.displaces)
        preempted = [victim for hold in holds for victim in hold.displaces if not self._borrows(hold, victim)]
        why = _why(holds[: len(member_fits)], victims, is_preempting=bool(preempted))
        self.by_work[work.id] = nomination = Nomination(work, member_fits, holds, why, preempted, grounds)
        self.listeners.notify(work.id)
        return nomination.refusal

    def take(self, work_id: str) -> Nomination | None:
        """Release the holds, so that the work can be decided afresh."""
        nomination = self.by_work.pop(work_id, None)
        for hold in nomination.holds if nomination else ():
            del self._work_of[hold.id]
            for victim in hold.displaces:
                self._doomed[victim] -= 1
                if not self._doomed[victim]:
                    del self._doomed[victim]
            self._on_host.get(hold.host, set()).discard(work_id)
            if not self._on_host.get(hold.host, True):
                del self._on_host[hold.host]
            self._ledger.release(hold.id)
        return nomination

    def cancel(self, work_id: str) -> None:
        """Release the holds for good. Others on those hosts may now need fewer victims."""
        if nomination := self.take(work_id):
            self._changed.update(
                work for hold in nomination.holds for work in self._on_host.get(hold.host, ())
            )

    def displace(self, victims: Iterable[Claim]) -> None:
        """More urgent work takes the room of the nominations among these."""
        for hold in [victim for victim in victims if victim.owner.kind == NOMINATION]:
            if work_id := self._work_of.get(hold.id):
                self.cancel(work_id)
                self._changed.add(work_id)
            else:
                # It is another scheduler's, or has just gone with the rest of its gang's.
                self._ledger.release(hold.id)

    def stands(self, nomination: Nomination) -> Steps[bool]:
        """Whether victims are still in the way, and the room will be there once they have gone."""
        ledger, member_fits = self._ledger, nomination.member_fits
        own = nomination.holds[: len(member_fits)]
        # A victim on another host is in the way only of a gang, or of the team's limit.
        team = ledger.teams.payer(nomination.work.owner.namespace)
        awaits_all = len(member_fits) > 1 or ledger.teams.restricts(team, ledger.now)
        awaited = (victim for hold in (nomination.holds if awaits_all else own) for victim in hold.displaces)
        remaining = list(filter(None, map(ledger.claim, awaited)))
        if not remaining or any(victim.stuck_from <= ledger.now for victim in remaining):
            return False
        own_ids = {hold.id for hold in own}
        by_host: dict[str, list[tuple[MemberFit, Claim]]] = {}
        for member_fit, hold in zip(member_fits, own, strict=True):
            by_host.setdefault(hold.host, []).append((member_fit, hold))
        for host, pairs in by_host.items():
            if (host_state := ledger.host_state(host)) is None:
                return False
            trial, working = (
                host_state.copy(),
                {c.id for c in host_state.host.cards if c.healthy and not c.cordoned},
            )
            for claim_id in host_state.claims:
                if claim_id in self._doomed or claim_id in own_ids:
                    trial.remove(claim_id)
            for (member, candidate), hold in pairs:
                claim = candidate.placement.claim(member.id, member.owner)
                usable = (
                    suits(host_state.host, candidate.placement.request)
                    and hold.amounts.cards.keys() <= working
                )
                if not (usable and trial.admits(claim, ledger.now)):
                    return False
                trial.add(claim)
            yield
        return True

    def requeue(self) -> None:
        for work_id in sorted(self._changed):
            if self._queue.get(work_id):
                self._queue.wake([self._queue.equivalence_class(work_id)])
                if self._ledger.teams.tree.has_quotas:
                    self._woken[work_id] = None
        self._changed.clear()

    def first_woken(self) -> Waiting | None:
        """Work whose victims may have gone. With quotas it goes first, however its team stands."""
        for work_id in list(self._woken):
            work = self._queue.get(work_id)
            if work and work_id in self.by_work and self._queue.is_active(work_id):
                return work
            del self._woken[work_id]
        return None

    def _borrows(self, hold: Claim, victim_id: str) -> bool:
        """Whether the victim is a borrower of the slot that the hold is in."""
        host_state = self._ledger.host_state(hold.host)
        victim = self._ledger.claim(victim_id)
        if not (hold.parent and host_state and victim):
            return bool(hold.parent)
        return host_state.borrows(victim, self._ledger.now)

    def _hold(self, member_fit: MemberFit) -> Claim:
        member, (placement, victims) = member_fit
        parent = self._ledger.claim(placement.parent or "")
        owner = Owner(NOMINATION, member.owner.namespace, member.owner.name)
        return msgspec.structs.replace(
            placement.claim(nomination_id(member.id), owner, member.priority),
            running=False,
            preemptibility=Preemptibility.FIXED,
            window=Window(end=parent.window.end) if parent else ALWAYS,
            displaces=tuple(v.id for v in victims if v.running and v.host == placement.host.name),
        )

    def _note(self, change: Change) -> None:
        if change.host in self._on_host:
            claim = change.new or change.old
            # If nominations woke each other, two on one host would never rest.
            if not (claim and claim.owner.kind == NOMINATION):
                self._changed |= self._on_host[change.host]


def _listed(names: Iterable[str]) -> str:
    ordered = sorted(set(names))
    return ", ".join(ordered[:_MOST_NAMED]) + (" and others" if len(ordered) > _MOST_NAMED else "")


def _why(holds: list[Claim], victims: list[Claim], *, is_preempting: bool) -> Refusal:
    where = _listed(f"slot {slot_name(h.parent)} on {h.host}" if h.parent else h.host for h in holds)
    reason = Reason.PREEMPTING if is_preempting else Reason.RECLAIMING
    verb = "are" if "," in where else "is"
    return refusal(reason, f"{where} {verb} being cleared of {_listed(str(v.owner) for v in victims)}")
