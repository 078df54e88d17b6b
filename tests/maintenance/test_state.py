import msgspec

from moorage.disruption.settings import MaintenanceSettings
from moorage.maintenance.state import MaintenanceState
from moorage.runtime.runtime import Runtime
from moorage.runtime.settings import Settings
from tests.support.rollouts import package, pool, rollout


def store(informer, manifest):
    manifest["metadata"] |= {"uid": manifest["metadata"]["name"], "resourceVersion": "1"}
    informer.store(msgspec.Raw(msgspec.json.encode(manifest)))


def test_a_large_fleet_is_assessed_a_part_at_a_time_and_no_reader_sees_a_node_before_that():
    runtime = Runtime(None, Settings())
    state = MaintenanceState(runtime, MaintenanceSettings())
    for manifest in pool("all", 300):
        store(runtime.nodes, manifest)

    store(state.stored, rollout("all", {"tuning": package()}))

    assert "all-299" not in state.node_statuses
    assert [one.name for one in state.statuses_on("all-299")] == ["all"]
    assert [len(statuses) for statuses in state.by_rollout().values()] == [300]
