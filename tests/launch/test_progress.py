import contextlib

import msgspec
import pytest

from moorage.backoff import Backoff
from moorage.kube.errors import UnreachableError
from moorage.launch import logs
from moorage.launch.manifests import RANK
from moorage.launch.progress import Member, failure_of

EVICTED = [{"type": "DisruptionTarget", "status": "True", "reason": "PreemptionByScheduler"}]


def failed(rank, code, *, deleted=False, why="Error", **status):
    metadata = {"name": f"train-{rank}", "annotations": {RANK: str(rank)}}
    if deleted:
        metadata["deletionTimestamp"] = "2027-01-01T00:00:00Z"
    state = {"terminated": {"exitCode": code, "reason": why}} if code is not None else {}
    status |= {"phase": "Failed", "containerStatuses": [{"name": "main", "state": state}]}
    return msgspec.convert({"metadata": metadata, "status": status}, Member)


@pytest.mark.parametrize(
    ("pods", "code", "why"),
    [
        ([failed(0, 143, deleted=True), failed(1, 7), failed(2, 1)], 7, "rank 1 exited with 7"),
        ([failed(0, 137, conditions=EVICTED), failed(0, 2)], 2, "rank 0 exited with 2"),
        ([failed(0, 137, why="OOMKilled")], 137, "rank 0 exited with 137 (OOMKilled)"),
        ([failed(0, 1), failed(1, 0, reason="DeadlineExceeded")], 124, "it reached its --time"),
        ([failed(0, None, reason="OutOfcpu", message="full")], 1, "pod train-0 was stopped: OutOfcpu: full"),
        ([failed(0, 0, deleted=True)], 1, "pod train-0 was stopped: no reason is given"),
        ([], 1, "its pod was deleted"),
    ],
)
def test_a_failed_job_has_the_exit_code_of_the_member_that_caused_it_and_never_0(pods, code, why):
    assert failure_of(pods) == (code, why)


class BreakingLog:
    """Serves a log from `sinceTime`, and breaks each connection but the last after so many lines."""

    def __init__(self, lines, breaks):
        self.lines = lines
        self.breaks = list(breaks)

    @contextlib.asynccontextmanager
    async def stream(self, path, params, seconds):
        since = params.get("sinceTime", "").removesuffix("Z").encode()
        most = self.breaks.pop(0) if self.breaks else None

        async def lines():
            for line in [line for line in self.lines if line >= since][:most]:
                yield line
            if most is not None:
                raise UnreachableError("reset")

        yield lines()


@pytest.mark.parametrize("breaks", [(), (1,), (2, 1, 2), (3, 0, 3), (4, 2), (6,)])
async def test_each_line_is_printed_once_however_the_connection_breaks(monkeypatch, breaks):
    monkeypatch.setattr(logs, "_BACKOFF", Backoff(0, 0))
    stamps = ("00.1", "00.1", "01.0", "01.2", "01.5", "02.0")
    lines = [f"2027-01-01T00:00:{stamp}Z line {number}".encode() for number, stamp in enumerate(stamps)]
    client = BreakingLog(lines, breaks)
    printed = []

    await logs.print_log(
        client, failed(3, 0), is_running=lambda: bool(client.breaks), write=printed.append, tell=pytest.fail
    )

    assert printed == [f"[3] line {number}\n".encode() for number in range(6)]
