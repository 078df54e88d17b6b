"""The job that schedules pods."""

from moorage.api.nodes import NODES
from moorage.api.pods import PODS
from moorage.kube.client import Client
from moorage.runtime.job import Finding, Job, Rule
from moorage.scheduling.audit import audit_fleet
from moorage.scheduling.scheduler import Scheduler
from moorage.scheduling.settings import SchedulingSettings


class Scheduling(Job):
    name = "scheduling"
    section = SchedulingSettings
    writes = (
        Rule("", ("pods/binding",), ("create",)),
        Rule("", ("pods/status", "persistentvolumes", "persistentvolumeclaims", "nodes"), ("patch",)),
    )

    async def lead(self) -> None:
        await Scheduler(self.runtime, self.runtime.settings.section(self.name, SchedulingSettings)).run()

    @classmethod
    async def audit(cls, client: Client) -> list[Finding]:
        return list(audit_fleet(await client.list(NODES), await client.list(PODS)))


JOB = Scheduling
