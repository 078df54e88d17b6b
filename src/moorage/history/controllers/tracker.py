"""Notes which pods and Jobs have changed, and when. It runs in every pod's event, so it does nothing else."""

from dataclasses import dataclass, field
from typing import NamedTuple

from moorage import clock
from moorage.api.k8s.jobs import Job
from moorage.api.k8s.pods import Pod
from moorage.errors import InputError
from moorage.history.decisions.records import Holding, Sighting, State, storable
from moorage.history.decisions.sightings import Seen, job_state, owner_key, sighting_of
from moorage.ledger.allowances import MICRO
from moorage.ledger.amounts import Amounts
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import Change
from moorage.ledger.tally import by_model
from moorage.placement.model.pausable import Steps
from moorage.placement.sources.allocated_cards import held_cards
from moorage.placement.sources.card_requests import pod_vendors
from moorage.runtime.runtime import Runtime


class Held(NamedTuple):
    since: float
    team: str
    amounts: Amounts
    host: Host


@dataclass(slots=True)
class Followed:
    pod: Pod
    created: float | None
    """With `bound` and `ended`, as in `Seen`."""
    bound: float | None = None
    ended: float | None = None
    is_gone: bool = False
    held: list[Held] = field(default_factory=list)
    """What it has held since it was last sighted."""
    user: str | None = None
    """None until it has been looked up."""


class Tracker:
    def __init__(self, runtime: Runtime) -> None:
        self.live: dict[str, Followed] = {}
        """By UID, the pods that have not ended."""
        self.changed: dict[str, Followed] = {}
        self.job_outcomes: dict[str, State] = {}
        self.binds = 0
        """A running count, by which the recorder knows when to stand back."""
        self._runtime = runtime
        self._payers: dict[str, str] = {}
        self._is_catching_up = True

    def follow(self) -> Steps[None]:
        """Begin with the pods that are cached, with a pause after each."""
        self._runtime.ledger.listeners.append(self._on_claim)
        self._runtime.ledger.teams.listeners.append(self._on_teams)
        yield from self._runtime.pods.subscribe_in_steps(self._on_pod)
        self._is_catching_up = False

    def on_job(self, old: Job | None, new: Job | None) -> None:
        job = new or old
        assert job is not None
        if old and not old.finished and (new is None or new.finished):
            key = owner_key(job.metadata.namespace, job.metadata.uid)
            self.job_outcomes[key] = job_state(job, is_gone=new is None)

    def look_again(self, uid: str) -> None:
        """At a live pod that the database lacks."""
        self._note_claim(self.live[uid])

    def sighting(self, followed: Followed) -> Sighting:
        runtime, pod = self._runtime, followed.pod
        team = self._payer(pod)
        node = runtime.nodes.get(pod.spec.node_name)
        in_cloud = node is not None and node.virtual
        held, followed.held = followed.held, []
        if pod.ended and followed.ended is None and not in_cloud:
            held = self._held_before(pod)
        holdings = [Holding(one.since, one.team, _gpus(one.host, one.amounts)) for one in held]
        was_sent_away = runtime.evictor.has_sent_away(pod)
        seen = Seen(followed.created, followed.bound, followed.ended, followed.is_gone, was_sent_away)
        cards = max((one.amounts.card_count for one in held), default=0)
        found = sighting_of(
            pod, seen, team=team, gang=runtime.gang_of(pod), holdings=holdings, cards_held=cards
        )
        found.pod.in_cloud = in_cloud
        return found

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod is not None
        uid = pod.metadata.uid
        followed = self.live.get(uid)
        if followed is None:
            if new is None or (old and old.ended) or not self._is_recorded(pod):
                return
            is_new = old is None and not self._is_catching_up
            followed = self.live[uid] = self.changed[uid] = Followed(pod, clock.now() if is_new else None)
            if pod.spec.node_name:
                self._note_claim(followed)
        elif pod.spec.node_name and not followed.pod.spec.node_name:
            self.binds += 1
            followed.bound = clock.now()
            self._note_claim(followed)
        followed.pod = pod
        if new is None or pod.ended:
            followed.ended = clock.now() if old else None
            followed.is_gone = new is None
            self.changed[uid] = self.live.pop(uid)

    def _is_recorded(self, pod: Pod) -> bool:
        if pod.spec.scheduler_name in self._runtime.scheduler_names or pod.spec.resource_claims:
            return True
        return bool(pod_vendors(pod) or pod.resources_by_claim)

    def _on_claim(self, change: Change) -> None:
        """A pod's cards can change while it runs: an init container ends, or a ResourceClaim is passed on."""
        old, new = change.old, change.new
        if old is None or new is None or old.amounts == new.amounts:
            return
        followed = self.live.get(new.id)
        if followed and followed.pod.spec.node_name:
            self._note_claim(followed)

    def _on_teams(self) -> None:
        """A namespace that has changed teams is charged to the new one from now on."""
        payer = self._runtime.ledger.teams.payer
        moved = {name: payer(name) for name, team in self._payers.items() if payer(name) != team}
        if not moved:
            return
        self._payers |= moved
        for followed in self.live.values():
            if followed.pod.metadata.namespace in moved and followed.pod.spec.node_name:
                self._note_claim(followed)

    def _payer(self, pod: Pod) -> str:
        namespace = pod.metadata.namespace
        if namespace not in self._payers:
            self._payers[namespace] = self._runtime.ledger.teams.payer(namespace)
        return self._payers[namespace]

    def _note_claim(self, followed: Followed) -> None:
        ledger, uid = self._runtime.ledger, followed.pod.metadata.uid
        claim = ledger.claim(uid)
        host_state = ledger.host_state(claim.host) if claim else None
        if claim and host_state:
            followed.held.append(Held(clock.now(), self._payer(followed.pod), claim.amounts, host_state.host))
        self.changed[uid] = followed

    def _held_before(self, pod: Pod) -> list[Held]:
        """For a pod that had ended when it was first seen, and so has no claim."""
        host_state = self._runtime.ledger.host_state(pod.spec.node_name)
        try:
            amounts = held_cards(pod)
        except InputError:
            return []
        host = host_state.host if host_state else Host(pod.spec.node_name)
        return [Held(clock.now(), self._payer(pod), amounts, host)]


def _gpus(host: Host, amounts: Amounts) -> dict[str, float]:
    return {storable(model): micro / MICRO for model, micro in by_model(host, amounts).items() if micro}
