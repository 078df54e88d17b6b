"""How much really happened, counted from the history and not from what the churn asked for."""

import json
import time
from collections import Counter

from tests.soak.stored import LEADER, condition, labels, node_of, notes
from tests.support.dra_inventory import results_of

SIGNS_OF_LIFE = {
    "share": "pods bound to cards",
    "DRA": "pods bound with claims",
    "promise": "commitments accepted",
    "burst": "pods bound to the cloud",
    "maintain": "node turns done",
    "serve": "calls answered",
}
RARER_SIGNS = {"gangs": "gangs started", "preemption": "pods preempted"}
"""They come by chance, minutes apart at times, so a long run needs only one of each."""
LONGEST_SILENCE_SECONDS = 300
_GANG = "scheduling.x-k8s.io/pod-group"


class Tally:
    def __init__(self, world):
        self._world, self._began = world, time.time()
        self.counts = Counter()
        self._last, self._silence = {}, Counter()

    def count(self, what):
        self._silence[what] = self._longest_silence(what)
        self._last[what] = time.time()
        self.counts[what] += 1

    def _longest_silence(self, what):
        return max(self._silence[what], time.time() - self._last.get(what, self._began))

    def idle_jobs(self, *, long=False):
        for job, sign in (SIGNS_OF_LIFE | (RARER_SIGNS if long else {})).items():
            if not self.counts[sign]:
                yield f"{job}: no {sign}"
            elif job in SIGNS_OF_LIFE and (seconds := self._longest_silence(sign)) > LONGEST_SILENCE_SECONDS:
                yield f"{job}: no {sign} for {seconds:.0f} s"

    def follow(self, event, old):
        if event.item and (read := getattr(self, f"_{event.kind}", None)):
            for what in read(old, event.item):
                self.count(what)

    def _pods(self, old, pod):
        if node_of(pod) and not node_of(old):
            if self._world.hardware.grants(pod):
                yield "pods bound to cards"
            elif not self._world.hardware.cards(node_of(pod)):
                yield "pods bound to the cloud"
            if pod["spec"].get("resourceClaims"):
                yield "pods bound with claims"
            if "extendedResourceClaimStatus" in pod["status"]:
                yield "pods whose limits a driver served"
            yield from self._gang_of(pod)
            if notes(pod).get("moorage.dev/slot"):
                yield "pods bound in slots"
        if old and (why := condition(pod, "DisruptionTarget")) and not condition(old, "DisruptionTarget"):
            yield f"pods evicted ({why['reason']})"

    def _gang_of(self, pod):
        name = labels(pod).get(_GANG)
        if group := self._world["podgroups"].get(f"{pod['metadata']['namespace']}/{name}"):
            members = (p for p in self._world["pods"].values() if labels(p).get(_GANG) == name)
            if sum(map(bool, map(node_of, members))) == group["spec"]["minMember"]:
                yield "gangs started"

    def _resourceclaims(self, old, claim):
        if results_of(claim) and not results_of(old or {}):
            yield "claims allocated"
        before, after = ((one or {}).get("status", {}).get("reservedFor", ()) for one in (old, claim))
        if 0 < len(before) < len(after):
            yield "pods that joined a claim"

    def _resourceslices(self, old, _):
        if not old:
            yield "slices published"

    def _events(self, old, event):
        if not old and event.get("reason") == "Preempted":
            yield "pods preempted"

    def _commitments(self, old, new):
        before, after = ((c or {}).get("status", {}).get("acceptedSpec") for c in (old, new))
        if after != before:
            yield "commitment changes accepted" if before else "commitments accepted"
        if old and condition(new, "Ready").get("reason") == "Rejected" != condition(old, "Ready").get(
            "reason"
        ):
            yield "commitments or changes rejected"

    def _nodes(self, old, new):
        for key, turn in notes(new).items():
            done = key.startswith("moorage.dev/turn_") and json.loads(turn).get("outcome") == "done"
            if done and "outcome" not in json.loads(notes(old).get(key, "{}")):
                yield "node turns done"
        boots = [(node or {}).get("status", {}).get("nodeInfo", {}).get("bootID") for node in (old, new)]
        if boots[0] and boots[0] != boots[1]:
            yield "nodes rebooted"

    def _instancerequests(self, old, _):
        if not old:
            yield "function instances started"

    def _leases(self, old, new):
        ours = LEADER.endswith(f"/{new['metadata']['name']}")
        if ours and old and old["spec"].get("holderIdentity") != new["spec"].get("holderIdentity"):
            yield "changes of leader"
