import math

import msgspec
import pytest

from moorage.api.k8s.jobs import RetriedJob
from tests.support.builders import pod
from tests.support.fleet import typed_pod


def on_eviction(action):
    return {
        "podFailurePolicy": {"rules": [{"action": action, "onPodConditions": [{"type": "DisruptionTarget"}]}]}
    }


@pytest.mark.parametrize(
    ("spec", "failed", "to_spare"),
    [
        ({}, 0, 6),
        ({"backoffLimit": 0}, 0, 0),
        ({"backoffLimit": 3}, 2, 1),
        ({"backoffLimit": 0} | on_eviction("Ignore"), 0, math.inf),
        (on_eviction("FailJob"), 0, 0),
        ({"backoffLimitPerIndex": 1, "backoffLimit": 100}, 1, 0),
        ({"backoffLimitPerIndex": 2, "backoffLimit": 100}, 1, 99),
    ],
)
def test_a_job_survives_as_many_evictions_as_it_has_retries_left(spec, failed, to_spare):
    job = msgspec.convert(
        {"metadata": {"name": "job"}, "spec": spec, "status": {"failed": failed}}, RetriedJob
    )
    retried = pod("p", annotations={"batch.kubernetes.io/job-index-failure-count": str(failed)})

    assert job.evictions_to_spare(typed_pod(retried)) == to_spare
