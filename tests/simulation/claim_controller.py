"""A stand-in for kube-controller-manager's controller of ResourceClaims, from Kubernetes' own account of it.

It makes claims from templates, takes ended pods out of `reservedFor`, and releases what is then unused.
"""

import contextlib

from tests.simulation.store import CLAIMS, PODS, TEMPLATES, Refusal, key_of

FINALIZER = "resource.kubernetes.io/delete-protection"
EXTENDED = "resource.kubernetes.io/extended-resource-claim"


class ClaimController:
    def __init__(self, store):
        self._store = store
        self.is_paused = False

    def step(self):
        store = self._store
        if self.is_paused:
            return
        for pod in list(store.items(PODS).values()) if store.items(TEMPLATES) else ():
            self._make_claims(pod)
        for claim in list(store.items(CLAIMS).values()):
            with contextlib.suppress(Refusal):
                self._release(claim)

    def _make_claims(self, pod):
        meta = pod["metadata"]
        statuses = list(pod["status"].get("resourceClaimStatuses", ()))
        for entry in pod["spec"].get("resourceClaims", ()):
            template = self._store.items(TEMPLATES).get(
                f"{meta['namespace']}/{entry.get('resourceClaimTemplateName')}"
            )
            if template is None or any(status["name"] == entry["name"] for status in statuses):
                continue
            name = f"{meta['name']}-{entry['name']}-{self._store.revision}"
            owner = {
                "apiVersion": "v1",
                "kind": "Pod",
                "name": meta["name"],
                "uid": meta["uid"],
                "controller": True,
            }
            own = {"name": name, "namespace": meta["namespace"], "ownerReferences": [owner]}
            self._store.create(CLAIMS, {"metadata": own, "spec": template["spec"]["spec"]})
            statuses.append({"name": entry["name"], "resourceClaimName": name})
            self._store.patch(PODS, key_of(pod), {"status": {"resourceClaimStatuses": statuses}}, "status")

    def _release(self, claim):
        key = key_of(claim)
        consumers = claim["status"].get("reservedFor", [])
        kept = [one for one in consumers if not self._is_done(claim, one)]
        is_deleted = "deletionTimestamp" in claim["metadata"]
        if kept and kept != consumers:
            self._store.patch(CLAIMS, key, {"status": {"reservedFor": kept}}, "status")
        elif not kept and (consumers or is_deleted):
            has_finalizer = FINALIZER in claim["metadata"].get("finalizers", ())
            cleared = {"allocation": None, "devices": None} if has_finalizer else {}
            self._store.patch(CLAIMS, key, {"status": {"reservedFor": None, **cleared}}, "status")
            self._store.patch(CLAIMS, key, {"metadata": {"finalizers": None}})
        if not kept and any(
            self._is_done(claim, one) for one in claim["metadata"].get("ownerReferences", ())
        ):
            self._store.delete(CLAIMS, key, {})

    def _is_done(self, claim, reference):
        pod = self._store.items(PODS).get(f"{claim['metadata']['namespace']}/{reference['name']}")
        if pod is None or pod["metadata"]["uid"] != reference["uid"]:
            return True
        never_runs = "deletionTimestamp" in pod["metadata"] and not pod["spec"].get("nodeName")
        # In 1.34 the end of a pod does not release the claim for its extended resources.
        is_extended = EXTENDED in claim["metadata"].get("annotations", {})
        return never_runs or (pod["status"]["phase"] in ("Succeeded", "Failed") and not is_extended)
