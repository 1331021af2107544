# Helm values for prometheus-adapter, which hands the queue depth to the workers' autoscaler on Kubernetes.
# Every frontend reports the same queue for a worker, so each worker is counted once.
rules:
  external:
    - seriesQuery: paged_parked_requests{namespace!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
      name: {as: queue_depth}
      metricsQuery: >-
        sum(paged_parked_requests{<<.LabelMatchers>>})
        + (sum(max by (worker) (paged_waiting_requests{<<.LabelMatchers>>})) or vector(0))
