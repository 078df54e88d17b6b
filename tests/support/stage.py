"""The scheduling component with no cluster, for what its readers make of stored objects."""

import json

import msgspec

from moorage.api import hami
from moorage.api.k8s.pods import PODS
from moorage.runtime.runtime import Runtime
from moorage.runtime.settings import Settings
from moorage.scheduling.component import SchedulingComponent
from moorage.scheduling.decisions.binding import gang_annotations
from moorage.scheduling.decisions.intake import as_waiting
from moorage.scheduling.settings import SchedulingSettings
from tests.support.gangs import Floor


class Stage(Floor):
    """The scheduling component's caches and its cycle, fed by hand. A pod that is placed is seen bound."""

    def __init__(self, *settings):
        super().__init__()
        self.runtime = Runtime(None, Settings(None, settings))
        self.component = SchedulingComponent(self.runtime)
        self.ledger = self.runtime.ledger
        self.cycle = self.runtime.cycle
        self.pods = {}
        self._settings = self.runtime.settings.section("scheduling", SchedulingSettings)

    def store(self, manifest):
        """Through the cache of its kind, as the watch would."""
        self._serial += 1
        meta = {
            "uid": manifest["metadata"]["name"],
            "resourceVersion": str(self._serial),
            **manifest["metadata"],
        }
        for kind, informer in self.runtime.informers.items():
            if (kind.api_version, kind.name) == (manifest["apiVersion"], manifest["kind"]):
                informer.store(msgspec.Raw(json.dumps(manifest | {"metadata": meta}).encode()))

    def queue(self, *manifests):
        for manifest in manifests:
            self.store(manifest)
            if manifest["kind"] == PODS.name and "nodeName" not in manifest["spec"]:
                self.pods[manifest["metadata"]["name"]] = manifest
                stored = self.runtime.pods.items["{namespace}/{name}".format(**manifest["metadata"])]
                waiting = as_waiting(stored, self._settings)
                self._serial += 1
                waiting.since = self.ledger.now - 1 / self._serial
                self.cycle.submit(waiting)

    def run(self, *manifests, after=0):
        started = super().run(*manifests, after=after)
        stored = {name: self.runtime.pods.items[str(self.ledger.claim(name).owner)] for name in started}
        size_of = self.cycle.gangs.size
        sizes = {
            name: gang_annotations(one, size_of(self.runtime.gang_of(one))) for name, one in stored.items()
        }
        for name in started:
            claim = self.ledger.claim(name)
            cards = "".join(
                f"{card},NVIDIA,{share.memory_mib},{share.cores}:"
                for card, share in claim.amounts.cards.items()
            )
            self.pods[name]["spec"]["nodeName"] = claim.host
            notes = self.pods[name]["metadata"]["annotations"]
            self.pods[name]["metadata"]["annotations"] = notes | {hami.ALLOCATED: f"{cards};"} | sizes[name]
            self.store(self.pods[name])
        return sorted(started)

    def finish(self, *names, phase="Succeeded"):
        for name in names:
            self.store(self.pods[name] | {"status": {"phase": phase}})
        return self.run()

    def end(self, *names):
        for name in names:
            self.cycle.withdraw(name)
            self.runtime.pods.forget("{namespace}/{name}".format(**self.pods.pop(name)["metadata"]))
        return self.run()

    def says(self, name):
        return str(self.refusals[name])
