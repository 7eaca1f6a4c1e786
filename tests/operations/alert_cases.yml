# For `promtool test rules`. The instance `bad` has every fault, and `good` none.
rule_files: [../../deploy/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="worldsvc",instance="bad"}', values: 0x20}
      - {series: 'up{job="worldsvc",instance="good"}', values: 1x20}
      - {series: 'worldsvc_stale{instance="bad"}', values: 1x20}
      - {series: 'worldsvc_stale{instance="good"}', values: 0x14 1x5}
      - {series: 'worldsvc_worker_restarts_total{instance="bad"}', values: 0+1x20}
      - {series: 'worldsvc_worker_restarts_total{instance="good"}', values: 0x10 1x9}
      - {series: 'worldsvc_refusals_total{instance="bad",code="session_lost"}', values: 0x15 1x4}
      - {series: 'worldsvc_refusals_total{instance="good",code="bad_input"}', values: 0+9x20}
      - {series: 'worldsvc_late_chunks_total{instance="bad",model="m"}', values: 0+10x20}
      - {series: 'worldsvc_late_chunks_total{instance="good",model="m"}', values: 0+1x20}
      - {series: 'worldsvc_request_seconds_count{instance="bad",kind="step",model="m"}', values: 0+100x20}
      - {series: 'worldsvc_request_seconds_count{instance="good",kind="step",model="m"}', values: 0+100x20}
      - {series: 'worldsvc_out_of_memory_errors_total{instance="bad"}', values: 0+1x20}
      - {series: 'worldsvc_used_bytes{instance="bad",device="disk",use="session_state"}', values: 90x20}
      - {series: 'worldsvc_budget_bytes{instance="bad",device="disk"}', values: 100x20}
      - {series: 'worldsvc_used_bytes{instance="good",device="disk",use="session_state"}', values: 50x20}
      - {series: 'worldsvc_budget_bytes{instance="good",device="disk"}', values: 100x20}
    promql_expr_test:
      - expr: count by (instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples: [{labels: '{instance="bad"}', value: 7}]
