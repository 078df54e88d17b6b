"""The users of `churn.py`, and beside them those who ask for devices by DRA, and the drivers' restarts."""

import asyncio
import contextlib

from moorage import clock
from moorage.api.k8s.pods import PREEMPTIBLE
from moorage.api.operators.gangs import GROUP_LABEL
from moorage.kube.errors import KubeError
from moorage.sandbox.dra_drivers import SIMULATE_DRA
from tests.soak.churn import CARD_MIB, LEAVES_AT, Churn
from tests.soak.stored import KEPT, name_of
from tests.support import dra
from tests.support.builders import node
from tests.support.gangs import pod_group

_GPU = "gpu.nvidia.com"
_HAMI = "hami-core-gpu.project-hami.io"
_FABRIC = "fabric.example.com"
_NAMESPACES = ("batch", "research", "vision-dev")
# Each with its drivers, the cards of its device plugin, and its pool. The pool `h100` is rebooted.
_NODES = {
    "dra-whole": ("nvidia=4,compute-domain", 0, "h100"),
    "dra-hami": ("hami=2", 0, "dra"),
    "dra-mig": ("nvidia-mig=2", 0, "dra"),
    "dra-channel": ("compute-domain", 2, "dra"),
    "dra-both": ("nvidia=2", 2, "dra"),
}


def _mig(profile):
    return dra.request("main", "mig.nvidia.com", f"device.attributes['{_GPU}'].profile == '{profile}'")


_REQUESTS = {
    "gpu": dra.request("main", _GPU),
    "two": dra.request("main", _GPU, count=2),
    "quarter": dra.request("main", _HAMI, capacity={"memory": "10Gi", "cores": 20}),
    "most": dra.request("main", _HAMI, capacity={"memory": "24Gi", "cores": 50}),
    "small-mig": _mig("1g.5gb"),
    "large-mig": _mig("3g.20gb"),
    "either": dra.first_available("main", dra.alternative("whole", _GPU), dra.alternative("shared", _HAMI)),
    "channel": dra.request("main", "compute-domain-default-channel.nvidia.com"),
    "link": dra.request("main", _FABRIC),
}
_ALONE = ("gpu", "gpu", "two", "quarter", "most", "small-mig", "large-mig", "either")
# What a pod asks for: its templates, and the cards in its limits.
_WISHES = (
    *(((name,), None) for name in _ALONE),
    (("channel",), 1),
    (("channel", "gpu"), None),
    (("link",), None),
    (("link",), 1),
    (("link", "quarter"), None),
)


async def furnish_devices(cluster):
    """After `furnish`. The simulated kubelet publishes the nodes' slices and classes."""
    links = [dra.device(f"link-{index}") for index in range(3)]
    await cluster.create(
        *(_node(name, *parts) for name, parts in _NODES.items()),
        dra.resource_slice("fabric", _FABRIC, links, allNodes=True),
        dra.device_class(_FABRIC, f"device.driver == '{_FABRIC}'"),
        *(
            dra.claim_template(name, request, namespace=namespace)
            for name, request in _REQUESTS.items()
            for namespace in _NAMESPACES
        ),
    )


def _node(name, drivers, plugin_cards, pool):
    labels = {"pool": pool, "nvidia.com/gpu.product": "NVIDIA-H100", "nvidia.com/gpu.memory": str(CARD_MIB)}
    return node(
        name, plugin_cards, CARD_MIB, "NVIDIA H100", labels=labels, annotations={SIMULATE_DRA: drivers}
    )


class DeviceChurn(Churn):
    """The pods of `Churn` land on the DRA nodes too, by their plain limits, and so do its bookings."""

    keeps_ended_sharers = False
    """kube-controller-manager 1.34 takes such a pod off its claim and puts it back, as fast as it can."""

    def paces(self):
        """Fewer pods come by plain limits, so that the API server has little more to do."""
        own = {self.add_claimant: 1.5, self.share_claim: 10, self.add_claiming_gang: 20}
        return super().paces() | own | {self.restart_driver: 20, self.add_pod: 0.9, self.add_gang: 20}

    def _claimant(self, dice, role, namespace, marks=None, *, templates=(), claims=(), **options):
        made = self._shaped(dice, role, namespace, marks, **options)
        entries = dra.pod_with_claims("", *claims, templates=templates)["spec"]["resourceClaims"]
        made["spec"]["resourceClaims"] = entries
        made["spec"]["containers"][0]["resources"]["claims"] = [{"name": one["name"]} for one in entries]
        return made

    def _standing(self, dice):
        """A role, its labels, and its fields of the spec."""
        standings = (
            ("claimant", {}, {}),
            ("borrower", {PREEMPTIBLE: "true"}, {}),
            ("brief", {}, {"activeDeadlineSeconds": dice.randint(3, 10)}),
            ("urgent", {}, {"priorityClassName": "urgent"}),
        )
        return dice.choices(standings, (4, 2, 1, 2))[0]

    async def _submit(self, manifest, role, seconds):
        """One in three stays for a time after it has completed, as a Job's pod does."""
        shares = any("resourceClaimName" in one for one in manifest["spec"].get("resourceClaims", ()))
        serial = int(manifest["metadata"]["name"].rpartition("-")[2])
        if serial % 3 == 0 and (self.keeps_ended_sharers or not shares):
            manifest["metadata"]["annotations"][KEPT] = "true"
        await super()._submit(manifest, role, seconds)

    async def add_claimant(self, dice):
        templates, cards = dice.choice(_WISHES)
        role, marks, more = self._standing(dice)
        namespace = dice.choices(_NAMESPACES, (4, 4, 1))[0]
        manifest = self._claimant(dice, role, namespace, marks, templates=templates, cards=cards, **more)
        await self._submit(manifest, role, dice.uniform(2, 35))

    async def share_claim(self, dice):
        """Pods of any standing come to one claim, which may be deleted while they still use it."""
        name = self._name("shared")
        namespace = dice.choice(_NAMESPACES)
        request = _REQUESTS[dice.choice(("gpu", "gpu", "most", "large-mig", "link"))]
        claim = dra.claim(name, request, namespace=namespace)
        claim["metadata"]["annotations"] = {LEAVES_AT: str(clock.now() + dice.uniform(10, 50))}
        await self._cluster.create(claim)
        for _ in range(dice.randint(2, 4)):
            role, marks, more = self._standing(dice)
            own = dice.choice(((), (), ("quarter",) if request is _REQUESTS["most"] else ("link",)))
            manifest = self._claimant(dice, role, namespace, marks, claims=[name], templates=own, **more)
            await self._submit(manifest, role, dice.uniform(2, 30))
            await asyncio.sleep(dice.choice((0, 0, 1, 6)))

    async def add_claiming_gang(self, dice):
        name = self._name("gang")
        size = dice.randint(2, 3)
        seconds = dice.uniform(15, 40)
        namespace = dice.choice(_NAMESPACES)
        templates, cards = dice.choice(_WISHES)
        options = {"templates": templates, "cards": cards} | dice.choice(
            ({}, {"priorityClassName": "urgent"})
        )
        leaves = {LEAVES_AT: str(clock.now() + seconds + 5)}
        await self._cluster.create(pod_group(name, size, namespace, leaves, scheduleTimeoutSeconds=8))
        for _ in range(size):
            member = self._claimant(dice, "member", namespace, {GROUP_LABEL: name}, **options)
            await self._submit(member, "member", seconds)

    async def restart_driver(self, dice):
        """All the slices of a pool go, or only one, while its pods run on."""
        stored = list(self._world["resourceslices"].values())
        if not stored:
            return
        pool = dice.choice(stored)["spec"]["pool"]["name"]
        own = [one for one in stored if one["spec"]["pool"]["name"] == pool]
        for one in dice.choice((own, own[:1])):
            await self._cluster.delete(one)
        await asyncio.sleep(dice.uniform(0.5, 10))
        await self.publish_again()

    async def publish_again(self):
        for last in list(self._world.hardware.slices.values()):
            if name_of(last) not in self._world["resourceslices"]:
                meta = {key: last["metadata"].get(key) for key in ("name", "ownerReferences")}
                with contextlib.suppress(KubeError):
                    await self._cluster.create(last | {"metadata": meta})
