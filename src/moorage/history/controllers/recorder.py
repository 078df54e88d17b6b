"""Turns what the tracker has noted into sightings, and stores them. The event loop never waits for that.

Two tasks meet at a bounded buffer. One fills it whatever the database does, since a pod's owners may soon
be gone. The other empties it through a thread, and takes out only what the database has confirmed.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import structlog
from prometheus_client import Counter, Gauge

from moorage import clock
from moorage.api.k8s.jobs import JOBS, Job
from moorage.api.k8s.pods import PODS
from moorage.api.v1alpha1.creators import POLICY
from moorage.backoff import Backoff
from moorage.containment import Source, Subject, report
from moorage.history.controllers.tracker import Followed, Tracker
from moorage.history.controllers.users import POLICY_BINDINGS, Users
from moorage.history.decisions.merge import joined
from moorage.history.decisions.records import Sighting, State
from moorage.history.decisions.sightings import job_of, job_state, owner_key
from moorage.history.settings import HistorySettings
from moorage.history.store import writes
from moorage.history.store.database import Database, DatabaseError
from moorage.history.store.rows import batches
from moorage.kube.informer import Informer
from moorage.runtime.pacing import pace
from moorage.runtime.runtime import Runtime

R = TypeVar("R")
log = structlog.get_logger()

_BACKOFF = Backoff(0.5, 10)
_BUSY_BINDS_A_SECOND = 50
_LONGEST_STANDING_BACK_SECONDS = 30
_PODS_IN_A_STEP = 50


class Recorder:
    def __init__(self, runtime: Runtime, settings: HistorySettings, database: Database) -> None:
        self._runtime = runtime
        self._settings = settings
        self._database = database
        self._thread = ThreadPoolExecutor(1, "history")
        self._tracker = Tracker(runtime)
        self._jobs = Informer(runtime.client, JOBS)
        self._bindings = Informer(
            runtime.client, POLICY_BINDINGS, params={"fieldSelector": f"metadata.name={POLICY}"}
        )
        self._users = Users(runtime.client, settings.controllers, self._jobs, self._bindings)
        self._collecting: dict[str, Followed] = {}
        self._buffer: dict[str, Sighting] = {}
        self._job_outcomes: dict[str, State | None] = {}
        self._buffered_through = 0.0
        self._has_news = asyncio.Event()
        self._is_migrated = False
        self._has_missed_some = True
        """Whether pods may have ended without the database being told."""

        metrics = runtime.metrics
        self._dropped = Counter(
            "moorage_history_dropped",
            "News of pods and Jobs that the full buffer did not take",
            registry=metrics,
        )
        self._stored_through = Gauge(
            "moorage_history_stored_timestamp_seconds", "Up to when history is stored", registry=metrics
        )
        waiting = Gauge("moorage_history_buffered_pods", "Pods that wait for the database", registry=metrics)
        waiting.set_function(lambda: len(self._buffer))

    async def run(self) -> None:
        self._jobs.subscribe(self._on_job)
        try:
            async with asyncio.TaskGroup() as group:
                for informer in (self._jobs, self._bindings):
                    group.create_task(informer.run())
                await asyncio.gather(self._jobs.catch_up(), self._bindings.catch_up())
                await pace(self._tracker.follow())
                group.create_task(self._store_forever())
                await self._collect_forever()
        finally:
            self._thread.shutdown(wait=False, cancel_futures=True)

    def _on_job(self, old: Job | None, new: Job | None) -> None:
        self._tracker.on_job(old, new)
        if old and new is None:
            self._users.remember_job(old)

    # Filling the buffer.

    async def _collect_forever(self) -> None:
        while True:
            await self._pause()
            await self._collect()
            self._has_news.set()

    async def _pause(self) -> None:
        """For longer while a backlog is being bound, which needs the CPU more."""
        seconds = self._settings.save_seconds
        deadline = clock.monotonic() + _LONGEST_STANDING_BACK_SECONDS
        while True:
            before = self._tracker.binds
            await asyncio.sleep(seconds)
            if self._tracker.binds - before < _BUSY_BINDS_A_SECOND * seconds or clock.monotonic() > deadline:
                return

    async def _collect(self) -> None:
        tracker = self._tracker
        now = clock.now()
        self._collecting, tracker.changed = tracker.changed, {}
        outcomes, tracker.job_outcomes = tracker.job_outcomes, {}
        self._users.begin_pass()
        for count, (uid, followed) in enumerate(self._collecting.items(), 1):
            try:
                if followed.user is None:
                    followed.user = await self._users.of(followed.pod)
                if followed.user is None and uid in tracker.live:
                    tracker.changed[uid] = followed
                self._put(uid, followed, outcomes)
            except Exception as error:
                report(Source.HANDLER, Subject(PODS.name, followed.pod.key), error)
            if count % _PODS_IN_A_STEP == 0:
                await asyncio.sleep(0)
        self._collecting = {}
        for job, state in outcomes.items():
            if len(self._job_outcomes) < self._settings.buffer_pods:
                self._job_outcomes[job] = state
            else:
                self._drop()
        # While the watch is down, nobody knows what still runs.
        if not self._runtime.pods.failing:
            self._buffered_through = now

    def _sighting(self, followed: Followed, outcomes: dict[str, State]) -> Sighting:
        sighting = self._tracker.sighting(followed)
        record = sighting.pod
        record.user = followed.user or ""
        if owner := job_of(followed.pod):
            job = self._jobs.get(f"{record.namespace}/{owner.name}")
            is_there = job is not None and job.metadata.uid == owner.uid
            record.job_state = job_state(job) if job and is_there else outcomes.get(record.owner_uid)
        return sighting

    def _put(self, uid: str, followed: Followed, outcomes: dict[str, State]) -> None:
        if uid in self._buffer:
            self._buffer[uid] = joined(self._buffer[uid], self._sighting(followed, outcomes))
        elif len(self._buffer) < self._settings.buffer_pods:
            self._buffer[uid] = self._sighting(followed, outcomes)
        elif uid in self._tracker.live:
            # It is in the cache anyway, so it can wait there.
            self._tracker.changed[uid] = followed
        else:
            self._drop()

    def _drop(self) -> None:
        self._dropped.inc()
        self._has_missed_some = True

    # Emptying it.

    async def _store_forever(self) -> None:
        failures = 0
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            try:
                await self._store()
            except DatabaseError as error:
                log.warning("history cannot be stored yet", error=str(error), buffered=len(self._buffer))
            except Exception as error:
                report(Source.WRITE, Subject(), error)
            else:
                failures = 0
                continue
            # It may come back restored from a backup.
            self._is_migrated = False
            self._has_missed_some = True
            failures += 1
            await asyncio.sleep(_BACKOFF.jittered(failures))

    async def _store(self) -> None:
        if not self._is_migrated:
            await self._call(Database.migrate)
            self._is_migrated = True
        through, outcomes = self._buffered_through, dict(self._job_outcomes)
        for uids in batches(list(self._buffer)):
            sightings = [self._buffer[uid] for uid in uids]
            await self._call(writes.store_pods, sightings)
            for uid, sighting in zip(uids, sightings, strict=True):
                if self._buffer[uid] is sighting:
                    del self._buffer[uid]
        if self._has_missed_some:
            self._has_missed_some = False
            outcomes = await self._settle_the_unseen() | outcomes
        await self._call(writes.store_progress, outcomes, through)
        for job in outcomes:
            self._job_outcomes.pop(job, None)
        self._stored_through.set(through)

    async def _settle_the_unseen(self) -> dict[str, State | None]:
        """End the pods that went unseen, and return what has become of the Jobs that did."""
        tracker = self._tracker
        unfinished = await self._call(writes.unfinished)
        known = (tracker.live, tracker.changed, self._collecting, self._buffer)
        lost = [uid for uid in unfinished.pods if not any(uid in some for some in known)]
        await self._call(writes.give_up, lost)
        for uid in tracker.live.keys() - unfinished.pods:
            tracker.look_again(uid)
        states = {
            owner_key(job.metadata.namespace, job.metadata.uid): job_state(job)
            for job in self._jobs.items.values()
        }
        # Of a Job that is gone, only its pods can still say how it ended.
        outcomes = {job: states.get(job) or tracker.job_outcomes.get(job) for job in unfinished.jobs}
        return {job: state for job, state in outcomes.items() if state is not State.RUNNING}

    async def _call(self, write: Callable[..., R], *arguments: Any) -> R:
        await self._runtime.wait_for_lease()
        return await asyncio.get_running_loop().run_in_executor(
            self._thread, write, self._database, *arguments
        )
