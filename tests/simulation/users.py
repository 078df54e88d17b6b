"""Three crowds of users: the soak's without DRA, those of a DRA fleet, and those who only queue."""

import asyncio

from moorage import clock
from moorage.api.operators.gangs import GROUP_LABEL, KAI_GROUPS
from moorage.sandbox.kubelet import RUN_SECONDS, SHUTDOWN_SECONDS
from tests.soak.churn import LEAVES_AT, Churn, furnish
from tests.soak.device_churn import DeviceChurn, furnish_devices
from tests.soak.stored import labels, node_of, notes
from tests.support.builders import node, pod
from tests.support.gangs import pod_group

URGENT = {
    "apiVersion": "scheduling.k8s.io/v1",
    "kind": "PriorityClass",
    "metadata": {"name": "urgent"},
    "value": 1000,
}


class FleetUsers(Churn):
    """All five parts, but for the calls to a gateway."""

    relies_on_the_webhook = False

    async def furnish(self):
        await furnish(self._cluster)

    def paces(self):
        return {act: seconds for act, seconds in super().paces().items() if act != self.call}


class DeviceUsers(DeviceChurn):
    """Pods, gangs, bookings and reboots, on a fleet where every node has a DRA driver."""

    relies_on_the_webhook = False
    keeps_ended_sharers = True

    async def furnish(self):
        await furnish(self._cluster, nodes={})
        await furnish_devices(self._cluster)

    def paces(self):
        paces = super().paces() | {self.add_pod: 2.5, self.add_gang: 40, self.book: 25, self.roll_out: 20}
        for act in (self.call, self.deploy, self.add_cloud_pod):
            del paces[act]
        return paces

    async def make_room(self):
        """Delete all but the single pods that wait, and their claims."""
        for kind in ("podgroups", "commitments", "noderollouts"):
            for item in list(self._world[kind].values()):
                await self._delete(item)
        for one in list(self._world["pods"].values()):
            if LEAVES_AT in notes(one) and (node_of(one) or GROUP_LABEL in labels(one)):
                await self._delete(one)


class QueueUsers(FleetUsers):
    """Whole cards and two priorities, on a small fleet, so that every eviction has one right answer."""

    async def furnish(self):
        await self._cluster.create(URGENT, *(node(f"node-{index}", 4) for index in range(4)))

    def paces(self):
        return {
            self.add_pod: 2,
            self.add_urgent_pods: 15,
            self.add_finishing_gang: 60,
            self.add_and_drop_gangs: 30,
            self.tidy: 1,
        }

    def _pod(self, dice, role, cards, **options):
        notes = {SHUTDOWN_SECONDS: str(dice.choice((1, 4, 8)))} | options.pop("annotations", {})
        return pod(
            self._name(role), cards=cards, annotations=notes, terminationGracePeriodSeconds=8, **options
        )

    async def add_pod(self, dice):
        await self._submit(self._pod(dice, "plain", dice.choice((1, 1, 2))), "plain", dice.uniform(20, 60))

    async def add_urgent_pods(self, dice):
        """First one that waits for its turn, and then one of its size and priority that preempts."""
        cards = dice.choice((2, 4, 4))
        for policy in ("Never", "PreemptLowerPriority"):
            manifest = self._pod(dice, "urgent", cards, priorityClassName="urgent", preemptionPolicy=policy)
            await self._submit(manifest, "urgent", dice.uniform(15, 25))
            await asyncio.sleep(1.5)

    async def add_finishing_gang(self, dice):
        """Two members end early and are deleted, while the others run on. KAI's groups get no status."""
        name = self._name("gang")
        leaves = {LEAVES_AT: str(clock.now() + 75)}
        await self._cluster.create(pod_group(name, 4, annotations=leaves, api_version=KAI_GROUPS.api_version))
        for seconds in (2, 3, 60, 60):
            notes = {"pod-group-name": name, RUN_SECONDS: str(seconds)}
            member = self._pod(dice, "member", 1, annotations=notes, priorityClassName="urgent")
            await self._submit(member, "member", 70)

    async def add_and_drop_gangs(self, dice):
        """A script that is interrupted: many gangs, none whole, and all deleted at once."""
        members = [self._pod(dice, "member", 1, labels={GROUP_LABEL: self._name("gang")}) for _ in range(40)]
        await asyncio.gather(*(self._submit(member, "member", 5) for member in members))
        await asyncio.sleep(dice.uniform(0, 0.05))
        stored = filter(None, (self._world["pods"].get(f"default/{m['metadata']['name']}") for m in members))
        await asyncio.gather(*map(self._delete, stored))
