# Every frontend reports the same worker gauges, so queries take their max. Each counts its own share, so counters are summed.
groups:
  - name: paged
    rules:
      - alert: PagedFrontendsDown
        expr: absent(up{job="paged"} == 1)
        for: 1m
        labels: {severity: critical}
        annotations: {summary: No frontend answers Prometheus.}

      - alert: PagedNoWorker
        expr: paged_ready_workers == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has no ready worker. Its requests fail after the resume timeout."}

      - alert: PagedRequestsFailing
        expr: sum(rate(paged_requests_total{outcome=~"failed|unavailable"}[5m])) / sum(rate(paged_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations: {summary: Over 1% of requests fail for the server's own reasons.}

      - alert: PagedWorkersUnstable
        expr: sum(increase(paged_resumes_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations: {summary: Requests keep moving between workers. Look for crashes in the workers' logs.}

      - alert: PagedQueueFull
        expr: sum(rate(paged_requests_total{outcome="rejected"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: Clients get 429. Add workers.}

      - alert: PagedQueueSlow
        expr: histogram_quantile(0.9, sum by (le) (rate(paged_queue_time_seconds_bucket[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations: {summary: One request in ten waits over 5 s to start. Add workers.}

      - alert: PagedKVCacheTooSmall
        expr: sum by (worker) (rate(paged_preemptions_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.worker }} keeps preempting requests. Lower PAGED_MAX_NUM_SEQS, or add workers."}
