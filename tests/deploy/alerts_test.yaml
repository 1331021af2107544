# For `promtool test rules`: a restart raises no alert, and lasting trouble raises each one.
rule_files: [../../deploy/monitoring/alerts.yaml]

tests:
  - name: one worker restart
    interval: 1m
    input_series:
      - {series: 'up{job="paged"}', values: 1x60}
      - {series: paged_ready_workers, values: 1x10 0 1x49}
      - {series: paged_resumes_total, values: 0x10 40x50}
      - {series: 'paged_requests_total{outcome="completed"}', values: 0+100x60}
      - {series: 'paged_requests_total{outcome="invalid"}', values: 0+100x60}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[1h])', eval_time: 1h, exp_samples: []}

  - name: everything wrong for an hour
    interval: 1m
    input_series:
      - {series: 'up{job="paged"}', values: 0x60}
      - {series: paged_ready_workers, values: 0x60}
      - {series: paged_resumes_total, values: 0+1x60}
      - {series: 'paged_requests_total{outcome="unavailable"}', values: 0+1x60}
      - {series: 'paged_requests_total{outcome="rejected"}', values: 0+1x60}
      - {series: 'paged_queue_time_seconds_bucket{le="10"}', values: 0x60}
      - {series: 'paged_queue_time_seconds_bucket{le="+Inf"}', values: 0+1x60}
      - {series: 'paged_preemptions_total{worker="w"}', values: 0+60x60}
    promql_expr_test:
      - {expr: 'count(ALERTS{alertstate="firing"})', eval_time: 1h, exp_samples: [{value: 7}]}
