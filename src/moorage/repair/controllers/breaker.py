"""Stores the breaker's trip, and releases it once a person has cleared it."""

from moorage import clock
from moorage.api.meta import moment
from moorage.api.v1alpha1.faults import FAULTS, FaultPhase, FaultStatus
from moorage.kube.reconciler import Reconciler, write_status
from moorage.repair.decisions.breaker import BREAKER_TRIPPED, trip
from moorage.repair.decisions.phases import released
from moorage.repair.state import NO_NODE, RepairState

_KEY = "breaker"


class BreakerController:
    def __init__(self, state: RepairState) -> None:
        self._state = state
        self._client = state.runtime.client
        self.work = Reconciler(_KEY, self._reconcile, workers=1)
        self.work.follow(state.faults, lambda _: [_KEY])

    async def _reconcile(self, _: str) -> None:
        state = self._state
        trips = state.faults_on(NO_NODE)
        if not any(fault.is_open for fault in trips) and (why := state.breaker()):
            state.faults.record(await self._client.create(FAULTS, trip(why, trips)))
        for fault in trips:
            status = fault.status
            if fault.is_open and fault.spec.cleared:
                status = released(fault, "a person reset the breaker", clock.now())
            elif status.phase is None:
                message = f"nothing new is evicted or repaired until: moorage fault clear {fault.key}"
                status = FaultStatus(
                    FaultPhase.NEEDS_PERSON, moment(clock.now()), message, until_cleared=True
                )
                text = f"{fault.spec.signal.message}, and {message}"
                state.runtime.recorder.event(FAULTS, fault, BREAKER_TRIPPED, text, warning=True)
            state.faults.record(await write_status(self._client, FAULTS, fault, status))
        # The last reset says which faults a person has seen.
        resets = sorted(
            (fault for fault in trips if not fault.is_open), key=lambda fault: fault.spec.occurrence
        )
        for fault in resets[:-1]:
            await self._client.delete(FAULTS, fault)
