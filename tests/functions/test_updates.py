"""What an update may rent."""

import pytest

from moorage.api.v1alpha1.functions import Stage
from moorage.functions.decisions.updates import Candidate, next_step


@pytest.mark.parametrize(("is_rented", "stage"), [(True, Stage.FAILED), (False, Stage.TRIAL)])
def test_a_faulty_trial_goes_on_only_if_it_costs_nothing(is_rented, stage):
    new = Candidate("new", Stage.TRIAL, fault="it was not ready in time", is_rented=is_rented)
    old = Candidate("old", None, has_run=True, ready=1)
    assert next_step([new, old], recreate=False).stages == {"new": stage, "old": None}


@pytest.mark.parametrize(("ready", "stage"), [(0, Stage.PROBATION), (1, Stage.TRIAL)])
def test_a_cloud_version_starts_ahead_of_calls_only_beside_a_warm_one(ready, stage):
    new = Candidate("new", Stage.STANDBY, is_rented=True)
    old = Candidate("old", None, has_run=True, ready=ready)
    assert next_step([new, old], recreate=False).stages["new"] is stage
    canary = next_step([new], recreate=False, others_serve=True, others_are_warm=bool(ready))
    assert canary.stages["new"] is stage
