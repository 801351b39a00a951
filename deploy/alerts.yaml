# Each alert has a runbook of the same name in docs/operations.md.
groups:
  - name: fleetscale
    rules:
      - alert: FleetscaleClusterStale
        expr: time() - max by (cluster) (fleetscale_cluster_fresh_timestamp_seconds) > 120
        for: 3m
        labels: {severity: critical}
        annotations: {summary: "No decisions are being made for {{ $labels.cluster }}"}
      - alert: FleetscaleAgentsDown
        expr: absent(fleetscale_lag_records{role="agents"}) unless on () fleetscale_records_total{role="run"}
        for: 5m
        labels: {severity: critical}
        annotations: {summary: "No agent worker is folding the log"}
      - alert: FleetscaleLagging
        expr: max by (role) (fleetscale_lag_records) > 1000
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The {{ $labels.role }} role is {{ $value }} records behind"}
      - alert: FleetscalePoolHeld
        expr: max by (cluster, pool, code) (fleetscale_pool_held) == 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.pool }} in {{ $labels.cluster }} is held by {{ $labels.code }}"}
      - alert: FleetscaleGangsHeld
        expr: max by (cluster, code) (fleetscale_gangs_held) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Jobs in {{ $labels.cluster }} get no nodes because of {{ $labels.code }}"}
      - alert: FleetscaleActuatorMissing
        expr: max by (cluster) (fleetscale_cluster_problem{code="actuator_missing"}) == 1
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "Nothing applies the decisions for {{ $labels.cluster }}"}
      - alert: FleetscaleClusterProblem
        expr: max by (cluster, code) (fleetscale_cluster_problem{code!~"actuator_missing|gangs_held"}) == 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.cluster }} has the problem {{ $labels.code }}"}
      - alert: FleetscaleActuationFailing
        expr: sum by (cluster) (increase(fleetscale_actuations_total{outcome="failed"}[30m])) > 0
        labels: {severity: warning}
        annotations: {summary: "A resize or an eviction failed in {{ $labels.cluster }}"}
      - alert: FleetscaleDrainsGivenUp
        expr: max by (cluster) (fleetscale_drain_nodes{state="given_back"}) > 0
        for: 2h
        labels: {severity: warning}
        annotations: {summary: "Drains in {{ $labels.cluster }} keep being given up"}
      - alert: FleetscaleRecordsRejected
        expr: sum by (code) (increase(fleetscale_rejected_records_total[15m])) > 0
        labels: {severity: warning}
        annotations: {summary: "The engine reported {{ $labels.code }}"}
      - alert: FleetscaleAuditFilling
        expr: fleetscale_audit_used_ratio > 0.8
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "The audit directory is near --max-size, where input stops being stored"}
      - alert: FleetscaleArchiveBehind
        expr: fleetscale_audit_unarchived_files > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Sealed audit files are not reaching the archive"}
