"""EC2 as a provider. boto3 blocks, so every call runs in a thread."""

import asyncio
import dataclasses
import math
import threading
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import boto3
import botocore.config
import msgspec
import structlog

from moorage import clock
from moorage.api.v1alpha1.pools import Tier
from moorage.burst.catalog import Price, load_catalog
from moorage.burst.provider import (
    Capabilities,
    CloudError,
    Fault,
    Instance,
    Listing,
    Order,
    Provider,
    Setup,
    State,
)
from moorage.burst.providers import start_script
from moorage.burst.providers.aws import market, user_data
from moorage.burst.providers.aws.console import MOUNT_FAILED, PULL_FAILED, Console, read_console
from moorage.burst.providers.aws.errors import translated, unless
from moorage.burst.providers.aws.launch import INSTALLATION_TAG, PRICE_TAG, START_TAG, Launcher, filters
from moorage.burst.providers.aws.settings import AwsSettings
from moorage.burst.workload import Workload
from moorage.errors import InputError

R = TypeVar("R")
log = structlog.get_logger()

GROUPS = {
    "us": ("us-east-1", "us-east-2", "us-west-1", "us-west-2"),
    "eu": ("eu-central-1", "eu-north-1", "eu-west-1", "eu-west-2", "eu-west-3"),
    "ap": (
        "ap-northeast-1",
        "ap-northeast-2",
        "ap-northeast-3",
        "ap-south-1",
        "ap-southeast-1",
        "ap-southeast-2",
    ),
    "ca": ("ca-central-1",),
    "sa": ("sa-east-1",),
}
_STATES = {
    "running": State.RUNNING,
    "shutting-down": State.GONE,
    "terminated": State.GONE,
    "stopping": State.ENDED,
    "stopped": State.ENDED,
}
_MISSING = ("InvalidInstanceID.NotFound", "InvalidInstanceID.Malformed")
_FAILURES = {
    PULL_FAILED: (Fault.IMAGE_PULL, "docker could not pull the image"),
    MOUNT_FAILED: (
        Fault.INVALID_REQUEST,
        "the volumes could not be mounted. "
        "Check the instance's role, and that no subPath is a link that leads out of its volume.",
    ),
}
_OWN_SHUTDOWN = "Client.InstanceInitiatedShutdown"
_INTERRUPTIONS = ("Server.", "Client.UserInitiatedShutdown")
_NEVER_BOOTED = (
    *("Server.InsufficientInstanceCapacity", "Server.InternalError"),
    *("Client.VolumeLimitExceeded", "Client.InternalError", "Client.InvalidKMSKey"),
)
_PRICING_REGION = "us-east-1"
_SPOT_PRICE_SECONDS = 600
_PRICE_SECONDS = 24 * 3600
_TEMPLATE_SECONDS = 1800
_FOLLOW_SECONDS = 5
_CONSOLE_SECONDS = 600
"""How long after a machine has terminated EC2 may take to publish its last console output."""
_TERMINATED_SECONDS = 3600
"""How long EC2 goes on showing a machine that has gone."""
_SURELY_LISTED_SECONDS = 600
"""The part of that time which is relied on, since EC2 says only that it is usually less than an hour."""


class Aws(Provider):
    capabilities = Capabilities(
        tiers=(Tier.ON_DEMAND, Tier.SPOT),
        logs=True,
        poll_seconds=10,
        create_seconds=120,
        volumes=True,
        lists_gone_seconds=_SURELY_LISTED_SECONDS,
    )

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._settings, self._session = setup.read(AwsSettings), boto3.session.Session()
        if self._session.get_credentials() is None:
            raise InputError("boto3 finds no credentials")
        self._launcher = Launcher(self.installation, self._settings)
        self._threads = ThreadPoolExecutor(48, "aws")
        self._making_client = threading.Lock()
        self._clients: dict[tuple[str, str], Any] = {}
        self._listed: Collection[str] = ()
        self._regions: dict[str, str] = {}
        """Where each machine is."""
        self._started: set[str] = set()
        self._silent_since: dict[str, float] = {}
        self._markets: dict[str, market.RegionMarket] = {}
        self._read_at: dict[tuple[str, Tier], float] = {}

    def regions(self, declared: Sequence[str]) -> list[str]:
        return list(
            dict.fromkeys(r for name in declared or GROUPS for r in GROUPS.get(name.lower(), (name,)))
        )

    def objection(self, workload: Workload) -> str:
        if not workload.gpus:
            return "it runs no pods without a GPU"
        if workload.claims and not self._settings.instance_profile:
            return f"the claim {workload.claims[0].claim} needs the setting providers.aws.instanceProfile"
        size = len(user_data.user_data(workload))
        return start_script.too_large(workload, size, user_data.LARGEST) or super().objection(workload)

    async def prices(self, catalog: Sequence[Price]) -> Sequence[Price]:
        is_live = self._settings.live_prices
        if is_live is None:
            is_live = list(catalog) == load_catalog("aws")
        if not is_live:
            return catalog
        await asyncio.gather(*(self._in_thread(self._read_market, region) for region in self._listed))
        return market.live_prices(catalog, self._markets)

    def _read_market(self, ec2: Any) -> None:
        """What cannot be read stays as it was, and is tried again with the next spot prices."""
        region, now = ec2.meta.region_name, clock.monotonic()
        if now - self._read_at.get((region, Tier.SPOT), -math.inf) < _SPOT_PRICE_SECONDS:
            return
        self._read_at[region, Tier.SPOT] = now
        known = self._markets.setdefault(region, market.RegionMarket())

        def read(what: str, reader: Callable[[], R], otherwise: R) -> R:
            try:
                with translated():
                    return reader()
            except (CloudError, msgspec.DecodeError) as error:
                log.warning(f"{what} cannot be read", provider="aws", region=region, error=str(error))
                return otherwise

        if now - self._read_at.get((region, Tier.ON_DEMAND), -math.inf) > _PRICE_SECONDS:
            pricing = self._client(_PRICING_REGION, "pricing")
            shapes = read("instance types", lambda: market.read_shapes(ec2), list[Price]())
            on_demand = read("prices", lambda: market.read_on_demand(pricing, region), dict[str, float]())
            known.shapes = shapes or known.shapes
            known.on_demand = on_demand or known.on_demand
            if shapes and on_demand:
                self._read_at[region, Tier.ON_DEMAND] = now
        if known.shapes:
            known.spot = read("spot prices", lambda: market.read_spot(ec2, known.shapes), known.spot)

    async def create(self, order: Order) -> Instance:
        deadline = clock.monotonic() + order.seconds
        instance = await self._in_thread(self._launcher.launch, order.offer.region, order, deadline)
        self._regions[instance.id] = instance.region
        return instance

    async def instances(self, regions: Collection[str]) -> Listing:
        found = await asyncio.gather(
            *(self._in_thread(self._list, r) for r in regions), return_exceptions=True
        )
        failed = {region: e for region, e in zip(regions, found, strict=True) if isinstance(e, BaseException)}
        if failed and len(failed) == len(regions):
            raise next(iter(failed.values()))
        for region, error in failed.items():
            log.warning(
                "region cannot be listed", region=region, error=getattr(error, "fault", type(error).__name__)
            )
        self._listed = [region for region in regions if region not in failed]
        instances = [instance for part in found if isinstance(part, list) for instance in part]
        unknown = {key: region for key, region in self._regions.items() if region in failed}
        self._regions = unknown | {instance.id: instance.region for instance in instances}
        self._started.intersection_update(self._regions)
        return Listing(instances, frozenset(failed))

    async def get(self, instance_id: str, region: str) -> Instance | None:
        with unless(*_MISSING):
            return await self._in_thread(self._get, region, instance_id)
        return None

    async def delete(self, instance_id: str, region: str) -> bool:
        with unless(*_MISSING):
            if instance_id:
                await self._in_thread(lambda ec2: ec2.terminate_instances(InstanceIds=[instance_id]), region)
                self._silent_since[instance_id] = clock.monotonic() - _CONSOLE_SECONDS
                return True
        return False

    async def logs(
        self, instance_id: str, *, tail: int | None, follow: bool, last: bool = False
    ) -> AsyncGenerator[bytes, None]:
        """EC2 keeps the last 64 KB of a console."""
        if instance_id not in self._regions:
            raise CloudError(Fault.UNAVAILABLE, f"{instance_id} is not in EC2's listing")
        shown = 0
        while region := self._regions.get(instance_id):
            console = await self._in_thread(_console, region, instance_id)
            numbers = sorted(number for number in console.lines if number > shown)
            skipped = 0 if tail is None else max(len(numbers) - tail, 0)
            for number in numbers[skipped:]:
                yield console.lines[number].encode() + b"\n"
            if console.outcome or not follow:
                return
            shown = max(numbers, default=shown)
            tail = None
            await asyncio.sleep(_FOLLOW_SECONDS)

    async def tidy(self) -> None:
        # Nobody asks after an orphan once it is deleted.
        for instance_id, since in list(self._silent_since.items()):
            if clock.monotonic() - since > _TERMINATED_SECONDS:
                self._silent_since.pop(instance_id, None)
        await asyncio.gather(
            *(self._in_thread(self._remove_old_templates, region) for region in self._listed)
        )

    async def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    async def _in_thread(self, work: Callable[..., R], region: str, *arguments: object) -> R:
        def run() -> R:
            with translated():
                return work(self._client(region), *arguments)

        return await asyncio.get_running_loop().run_in_executor(self._threads, run)

    def _client(self, region: str, service: str = "ec2") -> Any:
        with self._making_client:
            if (region, service) not in self._clients:
                # A retry inside the SDK would hide that the first try's outcome is unknown.
                config = botocore.config.Config(
                    retries={"total_max_attempts": 1},
                    connect_timeout=10,
                    read_timeout=60,
                    max_pool_connections=32,
                )
                url = self._settings.endpoint_url
                client = self._session.client(service, region, endpoint_url=url, config=config)
                self._clients[region, service] = client
            return self._clients[region, service]

    def _list(self, ec2: Any) -> list[Instance]:
        query = filters({f"tag:{INSTALLATION_TAG}": self.installation.id})
        return [instance for instance, _ in self._describe(ec2, {"Filters": query, "MaxResults": 1000})]

    def _describe(self, ec2: Any, query: dict[str, Any]) -> list[tuple[Instance, Any]]:
        """Each instance, with what EC2 said of its machine."""
        pages = ec2.get_paginator("describe_instances").paginate(**query)
        found = []
        for machine in pages.search("Reservations[].Instances[]"):
            instance = _instance(machine, ec2.meta.region_name)
            if self.installation.claim_of(instance.name):
                is_unsure = instance.state is State.RUNNING and START_TAG in _tags(machine)
                found.append((self._once_started(ec2, instance) if is_unsure else instance, machine))
        return found

    def _once_started(self, ec2: Any, instance: Instance) -> Instance:
        """A machine runs long before its container does, and only its console says when that starts."""
        if instance.id in self._started:
            return instance
        asked_at = clock.now()
        try:
            with translated():
                console = _console(ec2, instance.id)
        except CloudError as error:
            problem = f"its console cannot be read: {error}"
            return dataclasses.replace(instance, state=State.PENDING, may_have_started=True, message=problem)
        if console.started:
            self._started.add(instance.id)
            return instance
        return dataclasses.replace(instance, state=State.PENDING, pending_at=asked_at)

    def _get(self, ec2: Any, instance_id: str) -> Instance | None:
        found = self._describe(ec2, {"InstanceIds": [instance_id]})
        if not found:
            return None
        instance, machine = found[0]
        if instance.state is not State.GONE:
            return instance
        outcome = _console(ec2, instance_id).outcome
        if outcome in _FAILURES:
            fault, message = _FAILURES[outcome]
            return dataclasses.replace(instance, fault=fault, message=message)
        # A machine marks no exit once it is shutting down, so a 0 is that of a job that finished before.
        # After an interruption, any other code may say only that the container was killed.
        if outcome == "0" or (outcome and not instance.message.startswith(_INTERRUPTIONS)):
            return dataclasses.replace(instance, exit_code=int(outcome))
        if instance.message.startswith(_OWN_SHUTDOWN) and self._awaits_console(machine):
            return dataclasses.replace(instance, state=State.PENDING, may_have_started=True)
        return instance

    def _awaits_console(self, machine: Any) -> bool:
        """A large machine may shut down for a long time, so the wait starts only once it has terminated."""
        instance_id, now = machine["InstanceId"], clock.monotonic()
        if machine["State"]["Name"] == "terminated":
            self._silent_since.setdefault(instance_id, now)
        return now - self._silent_since.get(instance_id, now) < _CONSOLE_SECONDS

    def _remove_old_templates(self, ec2: Any) -> None:
        query = filters({f"tag:{INSTALLATION_TAG}": self.installation.id})
        for template in (
            ec2.get_paginator("describe_launch_templates").paginate(Filters=query).search("LaunchTemplates[]")
        ):
            ours = self.installation.claim_of(template["LaunchTemplateName"])
            if ours and clock.now() - template["CreateTime"].timestamp() > _TEMPLATE_SECONDS:
                ec2.delete_launch_template(LaunchTemplateId=template["LaunchTemplateId"])


def _console(ec2: Any, instance_id: str) -> Console:
    """The live console, or else the copy that EC2 makes when a machine changes its state."""
    latest = read_console("")
    with unless("UnsupportedOperation", "IncorrectInstanceState"), translated():
        latest = read_console(ec2.get_console_output(InstanceId=instance_id, Latest=True).get("Output") or "")
    if latest.outcome:
        return latest
    copy = read_console(ec2.get_console_output(InstanceId=instance_id).get("Output") or "")
    return copy if copy.outcome or not latest.started else latest


def _tags(machine: Any) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in machine.get("Tags", ())}


def _instance(machine: Any, region: str) -> Instance:
    tags = _tags(machine)
    price = tags.get(PRICE_TAG, "")
    reason = machine.get("StateReason", {}).get("Message", "")
    return Instance(
        id=machine["InstanceId"],
        name=tags.get("Name", ""),
        state=_STATES.get(machine["State"]["Name"], State.PENDING),
        region=region,
        hourly_usd=float(price) if price.isascii() and price.replace(".", "", 1).isdigit() else 0,
        endpoint=machine.get("PublicDnsName")
        or machine.get("PublicIpAddress")
        or machine.get("PrivateIpAddress", ""),
        message=reason,
        may_have_run=not reason.startswith(_NEVER_BOOTED),
    )
