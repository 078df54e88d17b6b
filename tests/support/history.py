"""Records for tests of history."""

from datetime import UTC, datetime

from moorage.history.decisions.records import Holding, PodRecord, Sighting, State
from moorage.history.store import writes
from moorage.history.store.database import Database
from moorage.history.store.rows import batches

MARCH = datetime(2027, 3, 1, tzinfo=UTC).timestamp()
HOUR = 3600
DAY = 24 * HOUR


def sighting(name, submitted=0, started=None, ended=None, *, gpus=1, model="A10", job="", gang="", **fields):
    """Times are seconds from the start of March. With `job` it is that Job's pod."""
    submitted, started, ended = (None if at is None else MARCH + at for at in (submitted, started, ended))
    state = State.PENDING if started is None else State.RUNNING
    usual = {"namespace": "default", "team": "vision", "user": "ann", "cards": max(round(gpus), 1)}
    usual |= {"state": state if ended is None else State.COMPLETED, "owner_uid": job, "workload": job or name}
    if started is not None:
        usual |= {"node": "a", "model": model, "gpus": gpus}
    pod = PodRecord(uid=name, name=name, submitted=submitted, started=started, ended=ended, **usual | fields)
    holdings = () if started is None else (Holding(started, pod.team, {model: gpus}),)
    kind = "PodGroup" if gang else "Job" if job else "Pod"
    return Sighting(pod, holdings, kind, gang or job or name, gang)


def store(database, *sightings, through=None, jobs=None):
    for batch in batches(sightings):
        writes.store_pods(database, batch)
    writes.store_progress(database, jobs or {}, 0 if through is None else MARCH + through)


def new_history(url):
    database = Database(url)
    database.migrate()
    return database
