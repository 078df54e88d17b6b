"""Stand-ins for kube-controller-manager's controllers: Jobs, disruption budgets, claims and the collector."""

import asyncio
import contextlib

from tests.simulation.claim_controller import ClaimController
from tests.simulation.store import BUDGETS, JOBS, PODS, Refusal, covers, key_of, timestamp

_PERIOD_SECONDS = 0.25


class KubeControllers:
    def __init__(self, store):
        self._store = store
        self.claims = ClaimController(store)
        self._owned = {}
        """The resource and the owners' UIDs of each object that has owners, by UID."""
        self._uids = set()
        store.listeners.append(self._on_write)

    async def run(self):
        while True:
            await asyncio.sleep(_PERIOD_SECONDS)
            self._collect_garbage()
            self.claims.step()
            for job in list(self._store.items(JOBS).values()):
                self._run_job(job)
            for budget in list(self._store.items(BUDGETS).values()):
                self._count_healthy(budget)

    def _on_write(self, write):
        meta = (write.new or write.old)["metadata"]
        self._owned.pop(meta["uid"], None)
        if write.new is None:
            self._uids.discard(meta["uid"])
            return
        self._uids.add(meta["uid"])
        if owners := {owner["uid"] for owner in meta.get("ownerReferences", ())}:
            self._owned[meta["uid"]] = (write.resource, write.key, owners)

    def _collect_garbage(self):
        for resource, key, owners in list(self._owned.values()):
            if owners.isdisjoint(self._uids):
                with contextlib.suppress(Refusal):
                    self._store.delete(resource, key, {})

    def _run_job(self, job):
        """One pod, which is made again if it goes before it has ended."""
        store = self._store
        meta = job["metadata"]
        pod_key = f"{key_of(job)}-pod"
        pod = store.items(PODS).get(pod_key)
        if "foregroundDeletion" in meta.get("finalizers", ()):
            if pod:
                store.delete(PODS, pod_key, {})
            else:
                store.patch(JOBS, key_of(job), {"metadata": {"finalizers": None}})
        elif job["status"].get("conditions"):
            return
        elif pod is None:
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": meta["name"], "uid": meta["uid"]}
            own = {"name": f"{meta['name']}-pod", "namespace": meta["namespace"]}
            own["ownerReferences"] = [owner | {"controller": True}]
            template = job["spec"]["template"]
            store.create(PODS, {"metadata": template["metadata"] | own, "spec": template["spec"]})
        elif outcome := {"Succeeded": "Complete", "Failed": "Failed"}.get(pod["status"]["phase"]):
            condition = {"type": outcome, "status": "True", "lastTransitionTime": timestamp()}
            status = {"conditions": [condition], "completionTime": timestamp()}
            store.patch(JOBS, key_of(job), {"status": status}, "status")

    def _count_healthy(self, budget):
        pods = (pod for pod in self._store.items(PODS).values() if covers(budget, pod))
        healthy = sum(
            p["status"]["phase"] == "Running" and "deletionTimestamp" not in p["metadata"] for p in pods
        )
        status = {
            "observedGeneration": budget["metadata"]["generation"],
            "disruptionsAllowed": max(healthy - budget["spec"]["minAvailable"], 0),
        }
        self._store.patch(BUDGETS, key_of(budget), {"status": status}, "status")
