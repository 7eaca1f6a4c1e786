# Prometheus alert rules. They expect the scrape job to be called `worldsvc`.
groups:
  - name: worldsvc
    rules:
      - alert: WorldsvcDown
        expr: up{job="worldsvc"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer, or refuses the key of the scrape."
      - alert: WorldsvcWorkerMissing
        expr: worldsvc_stale == 1
        for: 15m # A large model takes minutes to load.
        labels: {severity: critical}
        annotations:
          summary: "A worker of {{ $labels.instance }} has not answered for 15 minutes."
      - alert: WorldsvcWorkersRestart
        expr: increase(worldsvc_worker_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.instance }} keep stopping. The log has the cause."
      - alert: WorldsvcRequestsFail
        expr: increase(worldsvc_refusals_total{code=~"internal|session_lost|session_damaged|storage_error"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.instance }} fail with {{ $labels.code }}."
      - alert: WorldsvcChunksLate
        expr: >
          sum by (instance, model) (rate(worldsvc_late_chunks_total[5m]))
          / sum by (instance, model) (rate(worldsvc_request_seconds_count{kind="step"}[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "More than 5% of the chunks of {{ $labels.model }} are late."
      - alert: WorldsvcOutOfMemory
        expr: increase(worldsvc_out_of_memory_errors_total[10m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps running out of memory. Lower --memory-budget."
      - alert: WorldsvcDiskBudgetFull
        expr: worldsvc_used_bytes{device="disk"} / ignoring (use) worldsvc_budget_bytes > 0.85
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Sessions fill the disk budget of {{ $labels.instance }}. New ones will soon be refused."
