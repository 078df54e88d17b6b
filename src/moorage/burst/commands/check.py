"""`moorage burst check`: rents one instance with the user's key, and reports what the provider really does.

It runs one job through the same provider code as the controller, under an installation id of its own, so no
controller takes the instance for an orphan. The report holds no key, id or address.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
import random
import re
import secrets
from collections.abc import Awaitable, Callable, Mapping

import msgspec

from moorage import clock
from moorage.api.v1alpha1.pools import PoolSpec, PoolStrategy
from moorage.backoff import Backoff
from moorage.burst.clouds import Cloud
from moorage.burst.controllers.instance_secrets import until_silent
from moorage.burst.decisions.budgets import PoolUsage
from moorage.burst.decisions.offers import Offer, choose, label
from moorage.burst.identity import Installation
from moorage.burst.provider import CloudError, Doubts, Fault, Instance, Order, Provider, State
from moorage.burst.settings import BurstSettings
from moorage.burst.workload import File, Mount, Workload
from moorage.errors import MoorageError

INSTALLATION = Installation("moorage0check")
CLEAN_UP_SECONDS = 300
_EXIT_CODE = 7
_VALUE = 'it\'s "quoted", $(plain) and\non two lines'
_FILE = random.Random(0).randbytes(8000)
EXPECTED_OUTPUT = {
    "Its logs can be read": "begun",
    "A variable arrives byte for byte": f"env {hashlib.sha256(_VALUE.encode()).hexdigest()}",
    "A file arrives byte for byte": f"file {hashlib.sha256(_FILE).hexdigest()}",
    "The file has its mode": "mode 440",
}
_DELETE_BACKOFF = Backoff(1, 15)
_OVER = (State.ENDED, State.FAILED, State.GONE)
_ADDRESS = re.compile(r"\b\d{1,3}(\.\d{1,3}){3}\b|\b\d{12}\b|arn:\S+")
"""What an error may quote of the account: addresses, AWS account numbers and ARNs."""


class Result(msgspec.Struct):
    question: str
    answer: str
    ok: bool | None = None
    """None where Moorage works whatever the answer is."""


class Report(msgspec.Struct, rename="camel"):
    offer: str
    hourly_usd: float = msgspec.field(name="hourlyUSD")
    cost_usd: float = msgspec.field(name="costUSD", default=0.0)
    results: list[Result] = []

    @property
    def passed(self) -> bool:
        return all(result.ok is not False for result in self.results)


@dataclasses.dataclass(frozen=True)
class Plan:
    cloud: Cloud
    offer: Offer
    workload: Workload
    pool: PoolSpec
    seconds: float
    """After this long the instance is deleted, however far it has come."""

    @property
    def most_usd(self) -> float:
        return self.offer.hourly_usd * (self.seconds + CLEAN_UP_SECONDS) / 3600


def check_job(image: str, job_seconds: int, seconds: float) -> Workload:
    script = (
        "echo begun; "
        'printf "env "; printf %s "$VALUE" | sha256sum; '
        'printf "file "; sha256sum < /check/data; printf "mode "; stat -Lc %a /check/data; '
        f"sleep {job_seconds}; exit {_EXIT_CODE}"
    )
    return Workload(
        image,
        ("sh", "-c", script),
        env={"VALUE": _VALUE},
        restart_policy="Never",
        deadline_seconds=int(seconds),
        mounts=(Mount("check", "/check", read_only=True, files=(File("data", _FILE, 0o440),)),),
    )


async def open_clouds(pool: PoolSpec, settings: BurstSettings, only: str | None) -> dict[str, Cloud]:
    """Each with a listing and prices. The caller closes them."""
    clouds = {}
    for entry in pool.providers:
        if only in (None, entry.name):
            cloud = clouds[entry.name] = Cloud(entry.name, INSTALLATION, settings)
            if provider := await cloud.load():
                await cloud.refresh_listing(provider.regions(entry.regions))
                await cloud.refresh_prices()
    return clouds


def cheapest(
    pool: PoolSpec, clouds: Mapping[str, Cloud], *, image: str, gpu: str, job_seconds: int, seconds: float
) -> Plan:
    """Of any tier, and with or without a GPU unless `gpu` names one. The pool's budget does not count."""
    job = check_job(image, job_seconds, seconds)
    with_gpu = dataclasses.replace(job, gpus=1, accelerator=gpu)
    markets = {name: cloud.market for name, cloud in clouds.items()}
    providers = tuple(entry for entry in pool.providers if entry.name in clouds)
    wide = msgspec.structs.replace(pool, providers=providers, strategy=PoolStrategy.LOWEST_PRICE, budget=None)
    plans, skipped = [], []
    for workload in (with_gpu,) if gpu else (job, with_gpu):
        for tier in pool.capacity_types:
            one_tier = msgspec.structs.replace(wide, capacity_types=(tier,))
            choice = choose(workload, one_tier, markets, (), PoolUsage(), clock.now())
            skipped += [f"{skip.offer}: {skip.message}" for skip in choice.skipped]
            if choice.offer:
                plans.append(Plan(clouds[choice.offer.scope.provider], choice.offer, workload, pool, seconds))
    if not plans:
        raise MoorageError(f"there is nothing to rent. {'; '.join(list(dict.fromkeys(skipped))[:5])}")
    return min(plans, key=lambda plan: plan.offer.hourly_usd)


class Check:
    def __init__(self, plan: Plan, settings: BurstSettings, progress: Callable[[str], None]) -> None:
        assert plan.cloud.provider is not None
        self._plan, self._settings, self._progress = plan, settings, progress
        self._provider: Provider = plan.cloud.provider
        self._region = plan.offer.scope.region
        self._poll_seconds = settings.poll_seconds or self._provider.capabilities.poll_seconds
        self._run_id = secrets.token_hex(8)
        self._results: dict[str, Result] = {}
        self._instance: Instance | None = None
        self._began = clock.monotonic()
        self._settled_at = self._began
        """From then on, an instance that is not listed was never made."""

    async def run(self) -> Report:
        """However it ends, Ctrl-C included, it deletes what it has rented."""
        try:
            async with asyncio.timeout(self._plan.seconds):
                await self._try_a_job(self._provider.doubts())
        except TimeoutError:
            self._note("The job ends in time", f"no: not after {self._plan.seconds:.0f} s", ok=False)
        except CloudError as error:
            self._note("The provider answers", f"{error.fault}: {error}", ok=False)
        finally:
            await self._delete_everything()
        offer = self._plan.offer
        hours = (clock.monotonic() - self._began) / 3600 if self._instance else 0
        cost_usd = round(offer.hourly_usd * hours, 4)
        return Report(label(offer.scope), offer.hourly_usd, cost_usd, list(self._results.values()))

    def _note(self, question: str, answer: str, *, ok: bool | None = None) -> None:
        if self._instance:
            answer = answer.replace(self._instance.id, "***")
        self._results[question] = Result(question, _ADDRESS.sub("***", answer), ok)

    def _note_once(self, question: str) -> None:
        if question not in self._results:
            self._note(question, f"after {clock.monotonic() - self._began:.0f} s", ok=True)
            self._progress(f"{question} {self._results[question].answer}.")

    async def _ask(self, asking: Awaitable[Mapping[str, str]]) -> None:
        async with self._plan.cloud.calling():
            for question, answer in (await asking).items():
                self._note(question, answer)

    def _order(self, number: int, doubts: Doubts) -> Order:
        plan = self._plan
        seconds = self._settings.create_seconds or self._provider.capabilities.create_seconds
        self._settled_at = clock.monotonic() + seconds + self._settings.grace_seconds
        name = INSTALLATION.instance_name(self._run_id, number)
        workload = dataclasses.replace(plan.workload, published=doubts.ports)
        return Order(name, plan.offer.scope, plan.offer.hourly_usd, workload, seconds, plan.pool.egress)

    async def _try_a_job(self, doubts: Doubts) -> None:
        cloud = self._plan.cloud
        scope = self._plan.offer.scope
        dates = {price.updated for price in cloud.prices if price.accelerator_id == scope.accelerator_id}
        self._note("Prices are from", ", ".join(sorted(dates)))
        await self._ask(doubts.before(self._order(1, doubts)))
        order = self._order(2, doubts)
        self._progress(f"Renting {order.name}.")
        try:
            async with cloud.calling(order.seconds + 1) as provider:
                instance = self._instance = await provider.create(order)
        except CloudError as error:
            if not error.unsettled:
                self._settled_at = clock.monotonic()
            raise
        self._settled_at = clock.monotonic() + self._settings.grace_seconds
        self._note_once("The instance is made")
        while instance.state not in _OVER:
            await asyncio.sleep(self._poll_seconds)
            instance = await self._look(instance, doubts)
        self._judge(instance, await self._output(instance))
        if instance.exit_code is not None:
            await self._ask(doubts.after(instance))

    async def _look(self, instance: Instance, doubts: Doubts) -> Instance:
        cloud = self._plan.cloud
        if not await cloud.refresh_listing([self._region]):
            return instance
        seen = cloud.observed.by_id.get(instance.id)
        if seen:
            self._settled_at = clock.monotonic()
            self._note_once("It is listed by name")
        if seen and seen.state is State.RUNNING:
            self._note_once("Its container starts")
        if seen and seen.hourly_usd:
            quoted = self._plan.offer.hourly_usd
            self._note("It is billed at", f"${seen.hourly_usd:.3f}/h, and was quoted at ${quoted:.3f}/h")
        # One failed call is no reason to waste the instance.
        with contextlib.suppress(CloudError):
            if seen and seen.state is not State.GONE:
                await self._ask(doubts.during(seen))
                return seen
            async with cloud.calling() as provider:
                seen = await provider.get(instance.id, self._region)
            if seen is None and clock.monotonic() > self._settled_at:
                return dataclasses.replace(instance, state=State.GONE)
        return seen or instance

    async def _output(self, instance: Instance) -> str:
        if not self._provider.capabilities.logs:
            return ""
        async with self._plan.cloud.calling() as provider:
            lines = until_silent(provider.logs(instance.id, tail=None, follow=False, last=True))
            return b"".join([line async for line in lines]).decode(errors="replace")

    def _judge(self, instance: Instance, output: str) -> None:
        code = instance.exit_code
        said = f"no: {instance.state}, with {code}. {instance.message}".strip()
        self._note("The exit code arrives", "yes" if code == _EXIT_CODE else said, ok=code == _EXIT_CODE)
        for question, text in EXPECTED_OUTPUT.items():
            self._note(question, "yes" if text in output else "no", ok=text in output)
        runs = output.count("begun")
        self._note("The command runs once", "yes" if runs == 1 else f"no: {runs} times", ok=runs == 1)

    async def _delete_everything(self) -> None:
        deadline, tries = clock.monotonic() + CLEAN_UP_SECONDS, 0
        while not await self._is_all_gone():
            if clock.monotonic() > deadline:
                names = f"{INSTALLATION.prefix}{INSTALLATION.claim_name(self._run_id)}-*"
                answer = f"NOT KNOWN. Delete {names} in the provider's console, or it may be billed for ever"
                self._note("It is deleted", answer, ok=False)
                self._progress(answer)
                return
            tries += 1
            await asyncio.sleep(min(_DELETE_BACKOFF.after(tries), self._poll_seconds))
        self._note("It is deleted", "yes", ok=True)
        self._progress("Nothing is left at the provider.")

    async def _is_all_gone(self) -> bool:
        """Deletes what it finds, and believes only a listing."""
        cloud, is_settled = self._plan.cloud, clock.monotonic() >= self._settled_at
        is_listed = await cloud.refresh_listing([self._region])
        ours = INSTALLATION.claim_name(self._run_id)
        listed = [i for i in cloud.observed.by_id.values() if INSTALLATION.claim_of(i.name) == ours]
        left = {instance.id for instance in listed if instance.state is not State.GONE}
        unseen = {self._instance.id} if self._instance and not (is_listed and is_settled) else set()
        for instance_id in left | unseen:
            try:
                async with cloud.calling() as provider:
                    await provider.delete(instance_id, self._region)
            except CloudError as error:
                if error.fault is not Fault.THROTTLED:
                    self._progress(f"The delete failed, and is tried again: {error}")
        return is_listed and is_settled and not left
