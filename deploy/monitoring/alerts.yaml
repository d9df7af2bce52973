# Prometheus rules. They name no job, so they work under any scrape configuration. `namespace` keeps several
# deployments apart, and may be absent. Only the first rule cannot: give it a `namespace` if you have several.
groups:
  - name: demask
    rules:
      - alert: DemaskNoRouter
        expr: absent(demask_router_ready_shards)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus reaches no router.

      - alert: DemaskNoReadyShard
        expr: max by (namespace) (demask_router_ready_shards) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router has a ready shard. `demask status` says why.

      - alert: DemaskRequestsFail
        expr: |
          sum by (namespace) (rate(demask_router_requests_total{outcome=~"internal|unavailable"}[5m]))
            / sum by (namespace) (rate(demask_router_requests_total{outcome=~"ok|internal|unavailable"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The servers fail {{ $value | humanizePercentage }} of requests.

      # A tenant at its own limit has the outcome rate_limited, which does not count here.
      - alert: DemaskOverloaded
        expr: |
          sum by (namespace) (rate(demask_router_requests_total{outcome="resource_exhausted"}[5m]))
            / sum by (namespace) (rate(demask_router_requests_total{outcome=~"ok|resource_exhausted"}[5m])) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Full servers refuse {{ $value | humanizePercentage }} of requests. Add shards or routers.

      - alert: DemaskQueueIsSlow
        expr: histogram_quantile(0.95, sum by (namespace, model, le) (rate(demask_router_queue_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests for {{ $labels.model }} wait more than 2.5 s in a queue. Add shards.

      # Unlike the rule above, this one also sees requests whose callers give up in the queue.
      - alert: DemaskQueueNeverEmpties
        expr: sum by (namespace, model) (demask_shard_waiting) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} have been waiting for 10 minutes on end. Add shards.

      - alert: DemaskStreamsStall
        expr: histogram_quantile(0.95, sum by (namespace, model, le) (rate(demask_router_block_gap_seconds_bucket[5m]))) > 2.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the blocks of {{ $labels.model }} come more than 2.5 s after the one before.

      - alert: DemaskKvCacheIsFull
        expr: avg_over_time(demask_shard_kv_use[5m]) > 0.95
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The KV cache of {{ $labels.instance }} is full. Add shards, or lower --max-running.

      - alert: DemaskShardsKeepFailing
        expr: sum by (namespace, model) (increase(demask_router_failovers_total[10m])) > 0
        for: 15m # One failure leaves the window before this.
        labels: {severity: warning}
        annotations:
          summary: Streams of {{ $labels.model }} keep moving because shards fail.

      - alert: DemaskBadCredentials
        expr: demask_router_stale_credentials == 1 or demask_shard_stale_credentials == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A changed key, tenant or certificate file on {{ $labels.instance }} is bad, so the old ones stay in force.
