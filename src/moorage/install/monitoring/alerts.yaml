# Prometheus rules for one install of Moorage. docs/guides/operations.md says what to do about each.
groups:
- name: moorage
  rules:
  - alert: MoorageNoLeader
    expr: absent(moorage_leader == 1)
    for: 2m
    labels: {severity: critical}
    annotations: {summary: "No controller leads, so no pod is scheduled."}
  - alert: MoorageNoStandby
    expr: count(moorage_leader) == 1
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Only one controller runs. If it stops, new GPU pods are refused."}
  - alert: MoorageWatchFailing
    expr: max by (kind) (moorage_watch_failing) == 1
    for: 5m
    labels: {severity: critical}
    annotations: {summary: "A controller cannot read the kind {{ $labels.kind }} from the API server."}
  - alert: MoorageUnreadableObjects
    expr: max(moorage_unreadable_objects) > 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "{{ $value }} stored objects cannot be decoded."}
  - alert: MoorageInternalErrors
    expr: sum(increase(moorage_contained_failures_total[15m])) > 0
    for: 1m
    labels: {severity: warning}
    annotations: {summary: "A controller has met a bug, and kept it to one object."}
  - alert: MoorageStalling
    expr: max(moorage_longest_stall_seconds) > 2
    for: 1m
    labels: {severity: warning}
    annotations: {summary: "A controller has stalled for {{ $value }} s. A long stall costs the lease."}
  - alert: MoorageCardsOverbooked
    expr: max(moorage_cards_overbooked) > 0
    for: 2m
    labels: {severity: critical}
    annotations: {summary: "More runs than fits on {{ $value }} cards."}
  - alert: MoorageCardsBroken
    expr: sum by (model) (moorage_cards{state="broken"}) > 0
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "{{ $value }} cards of the model {{ $labels.model }} are broken."}
  - alert: MoorageBindsFailing
    expr: >-
      sum(rate(moorage_binds_total{result=~"refused|unknown"}[5m])) / sum(rate(moorage_binds_total[5m])) > 0.2
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "{{ $value | humanizePercentage }} of Bindings are refused or get no answer."}
  - alert: MoorageReportsDropped
    expr: sum(increase(moorage_reports_dropped_total[10m])) > 0
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Events and conditions are being given up, so pods may not say why they wait."}
  - alert: MoorageHistoryNotStored
    expr: time() - max(moorage_history_stored_timestamp_seconds) > 300
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "History does not reach its database, and waits in the leader's memory."}
  - alert: MooragePodWaitingLong
    expr: max(moorage_longest_wait_seconds) > 6 * 3600
    for: 5m
    labels: {severity: info}
    annotations: {summary: "A pod has waited for {{ $value | humanizeDuration }}."}
  - alert: MoorageTeamUnderQuota
    expr: max by (team) (moorage_team_waiting_under_quota_gpus) > 0
    for: 30m
    labels: {severity: warning}
    annotations: {summary: "Team {{ $labels.team }} waits for {{ $value }} GPUs that its quota has room for."}
  - alert: MoorageTeamsUnsound
    expr: max(moorage_teams_unsound) > 0
    for: 30m
    labels: {severity: warning}
    annotations: {summary: "{{ $value }} teams have a mistake in their line, or a quota that is not backed."}
  - alert: MoorageCommitmentShort
    expr: max(moorage_commitments_short) > 0
    for: 5m
    labels: {severity: critical}
    annotations: {summary: "{{ $value }} commitments hold less than they were promised."}
  - alert: MoorageNovaRefused
    expr: sum by (status) (increase(moorage_nova_replies_total{status!="200"}[10m])) > 0
    labels: {severity: critical}
    annotations: {summary: "Nova got HTTP {{ $labels.status }}, and placed VMs without regard to commitments."}
  - alert: MoorageLimesSyncFailing
    expr: max(moorage_limes_sync_failing) > 0
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Commitments cannot be read from Limes, so one that it rolled back keeps its room."}
  - alert: MoorageOverBudget
    expr: max by (pool) (moorage_burst_hourly_usd - moorage_burst_budget_hourly_usd) > 0.01
    for: 5m
    labels: {severity: critical}
    annotations: {summary: "NodePool {{ $labels.pool }} is {{ $value | humanize }} USD an hour over its budget."}
  - alert: MoorageInstanceNotDeleted
    expr: max by (pool) (moorage_burst_failing_deletes) > 0
    for: 10m
    labels: {severity: critical}
    annotations: {summary: "{{ $value }} instances of NodePool {{ $labels.pool }} cannot be deleted, and are billed."}
  - alert: MoorageOrphanedInstances
    expr: max by (provider) (moorage_burst_orphans) > 0
    for: 30m
    labels: {severity: critical}
    annotations: {summary: "{{ $value }} instances at {{ $labels.provider }} belong to no claim, and are billed."}
  - alert: MoorageProviderDown
    expr: max by (provider) (moorage_burst_provider_up) == 0
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "The instances at {{ $labels.provider }} cannot be listed."}
  - alert: MoorageRolloutErroring
    expr: >-
      max by (skyhook_name) (skyhook_node_status_count{status="erroring"} or skyhook_rollout_should_stop) > 0
    for: 15m
    labels: {severity: warning}
    annotations: {summary: "Rollout {{ $labels.skyhook_name }} has failed on a node, or has stopped itself."}
  - alert: MoorageRolloutStalled
    expr: >-
      max by (skyhook_name) (skyhook_status{status=~"in_progress|blocked"}) == 1
      and max by (skyhook_name) (changes(skyhook_node_status_count{status="complete"}[1h])) == 0
    for: 3h
    labels: {severity: warning}
    annotations: {summary: "Rollout {{ $labels.skyhook_name }} has finished no node for hours."}
  - alert: MoorageFaultNeedsPerson
    expr: max(moorage_faults{phase="NeedsPerson"}) > 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "{{ $value }} faults cannot be repaired without a person."}
  - alert: MoorageBreakerTripped
    expr: max(moorage_repair_breaker_tripped) > 0
    for: 1m
    labels: {severity: critical}
    annotations: {summary: "Many nodes have failed together, so evictions and repairs have stopped."}
  - alert: MoorageFunctionDown
    expr: max by (namespace, function) (moorage_function_versions{phase=~"ERROR|DEGRADED"}) > 0
    for: 5m
    labels: {severity: warning}
    annotations: {summary: "A version of {{ $labels.namespace }}/{{ $labels.function }} has no ready instance."}
  - alert: MoorageCallsFailing
    expr: >-
      sum(rate(moorage_gateway_replies_total{status=~"5.."}[5m])) / sum(rate(moorage_gateway_replies_total[5m]))
      > 0.05
    for: 10m
    labels: {severity: warning}
    annotations: {summary: "{{ $value | humanizePercentage }} of the gateways' replies are 5xx."}
