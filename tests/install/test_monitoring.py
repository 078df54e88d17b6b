"""The real promtool on the rules and the panels. That their metrics exist is tested on a sandbox."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support.monitoring import RULES, TARGETS

# Each series of a fleet that is well, as promtool writes them: a start and a step.
WELL = {
    'moorage_leader{instance="a"}': "1+0",
    'moorage_leader{instance="b"}': "0+0",
    'moorage_watch_failing{kind="Pod"}': "0+0",
    "moorage_unreadable_objects": "0+0",
    "moorage_contained_failures_total": "0+0",
    "moorage_cards_overbooked": "0+0",
    'moorage_cards{model="A10",state="broken"}': "0+0",
    'moorage_cards{model="A10",state="used"}': "8+0",
    'moorage_binds_total{result="bound"}': "0+100",
    'moorage_binds_total{result="refused"}': "0+1",
    "moorage_reports_dropped_total": "7+0",
    "moorage_history_stored_timestamp_seconds": "0+120",
    "moorage_longest_wait_seconds": "0+60",
    "moorage_longest_stall_seconds": "0.1+0",
    'moorage_team_waiting_under_quota_gpus{team="t"}': "0+0",
    "moorage_teams_unsound": "0+0",
    "moorage_commitments_short": "0+0",
    'moorage_nova_replies_total{status="200"}': "0+100",
    'moorage_nova_replies_total{status="401"}': "0+0",
    "moorage_limes_sync_failing": "0+0",
    'moorage_burst_hourly_usd{pool="p"}': "40+0",
    'moorage_burst_budget_hourly_usd{pool="p"}': "40+0",
    'moorage_burst_failing_deletes{pool="p"}': "0+0",
    'moorage_burst_orphans{provider="aws"}': "0+0",
    'moorage_burst_provider_up{provider="aws"}': "1+0",
    'skyhook_status{skyhook_name="r",status="in_progress"}': "1+0",
    'skyhook_node_status_count{skyhook_name="r",status="complete"}': "0+1",
    'skyhook_node_status_count{skyhook_name="r",status="erroring"}': "0+0",
    'skyhook_rollout_should_stop{skyhook_name="r"}': "0+0",
    'moorage_faults{phase="NeedsPerson"}': "0+0",
    "moorage_repair_breaker_tripped": "0+0",
    'moorage_function_versions{namespace="n",function="f",phase="ACTIVE"}': "1+0",
    'moorage_gateway_replies_total{status="200"}': "0+100",
    'moorage_gateway_replies_total{status="502"}': "0+1",
}
FAULTS = [
    (None, {}),
    ("MoorageNoLeader", {'moorage_leader{instance="a"}': "0+0"}),
    ("MoorageNoStandby", {'moorage_leader{instance="b"}': None}),
    ("MoorageWatchFailing", {'moorage_watch_failing{kind="Pod"}': "1+0"}),
    ("MoorageInternalErrors", {"moorage_contained_failures_total": "0+1"}),
    ("MoorageStalling", {"moorage_longest_stall_seconds": "3+0"}),
    ("MoorageUnreadableObjects", {"moorage_unreadable_objects": "1+0"}),
    ("MoorageCardsOverbooked", {"moorage_cards_overbooked": "1+0"}),
    ("MoorageCardsBroken", {'moorage_cards{model="A10",state="broken"}': "1+0"}),
    ("MoorageBindsFailing", {'moorage_binds_total{result="refused"}': "0+50"}),
    ("MoorageReportsDropped", {"moorage_reports_dropped_total": "0+1"}),
    ("MoorageHistoryNotStored", {"moorage_history_stored_timestamp_seconds": "60+0"}),
    ("MooragePodWaitingLong", {"moorage_longest_wait_seconds": "30000+60"}),
    ("MoorageTeamUnderQuota", {'moorage_team_waiting_under_quota_gpus{team="t"}': "8+0"}),
    ("MoorageTeamsUnsound", {"moorage_teams_unsound": "1+0"}),
    ("MoorageCommitmentShort", {"moorage_commitments_short": "1+0"}),
    ("MoorageNovaRefused", {'moorage_nova_replies_total{status="401"}': "0+1"}),
    ("MoorageLimesSyncFailing", {"moorage_limes_sync_failing": "1+0"}),
    ("MoorageOverBudget", {'moorage_burst_hourly_usd{pool="p"}': "41+0"}),
    ("MoorageInstanceNotDeleted", {'moorage_burst_failing_deletes{pool="p"}': "1+0"}),
    ("MoorageOrphanedInstances", {'moorage_burst_orphans{provider="aws"}': "1+0"}),
    ("MoorageProviderDown", {'moorage_burst_provider_up{provider="aws"}': "0+0"}),
    ("MoorageRolloutErroring", {'skyhook_node_status_count{skyhook_name="r",status="erroring"}': "1+0"}),
    ("MoorageRolloutErroring", {'skyhook_rollout_should_stop{skyhook_name="r"}': "1+0"}),
    ("MoorageRolloutStalled", {'skyhook_node_status_count{skyhook_name="r",status="complete"}': "3+0"}),
    ("MoorageFaultNeedsPerson", {'moorage_faults{phase="NeedsPerson"}': "1+0"}),
    ("MoorageBreakerTripped", {"moorage_repair_breaker_tripped": "1+0"}),
    ("MoorageFunctionDown", {'moorage_function_versions{namespace="n",function="f",phase="ERROR"}': "1+0"}),
    ("MoorageCallsFailing", {'moorage_gateway_replies_total{status="502"}': "0+10"}),
]


@pytest.fixture
def promtool(tmp_path):
    if not shutil.which("promtool"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("no promtool: run scripts/install-system")

    def run(verb, document):
        (tmp_path / "input.json").write_text(json.dumps(document))
        done = subprocess.run(
            ["promtool", verb, "rules", "input.json"], cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr

    return run


@pytest.mark.slow
def test_each_fault_fires_its_alert_and_no_other(promtool, moorage, tmp_path):
    (tmp_path / "alerts.yaml").write_text(moorage("manifests", "--alerts")[1])
    firing = 'count by (alertname) (ALERTS{alertstate="firing"})'
    cases = [
        {
            "interval": "2m",
            "input_series": [
                {"series": name, "values": f"{v}x100"} for name, v in (WELL | fault).items() if v
            ],
            "promql_expr_test": [
                {
                    "expr": firing,
                    "eval_time": "190m",
                    "exp_samples": [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else [],
                }
            ],
        }
        for alert, fault in FAULTS
    ]

    assert {alert for alert, _ in FAULTS} == {None, *RULES}
    promtool("test", {"rule_files": ["alerts.yaml"], "evaluation_interval": "5m", "tests": cases})


def test_each_of_grafanas_queries_parses(promtool, moorage):
    queries = {target["expr"].replace("$__rate_interval", "5m") for target in TARGETS}
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]

    promtool("check", {"groups": [{"name": "grafana", "rules": rules}]})
    assert json.loads(moorage("manifests", "--grafana")[1])["uid"] == "moorage"


def test_the_operations_guide_explains_exactly_the_alerts_that_there_are():
    guide = (Path(__file__).parents[2] / "docs/guides/operations.md").read_text()

    assert re.findall(r"^\| `(Moorage\w+)`", guide, re.MULTILINE) == list(RULES)
