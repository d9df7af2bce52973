# For `promtool test rules`. A series has a value for each minute. Each case is healthy first, and then must fire.
rule_files:
  - ../../deploy/monitoring/alerts.yaml
tests:
  - name: the routers vanish
    interval: 1m
    input_series:
      - series: demask_router_ready_shards
        values: 1x20
    alert_rule_test:
      - {alertname: DemaskNoRouter, eval_time: 20m}
      - alertname: DemaskNoRouter
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: Prometheus reaches no router.

  - name: one router has no shard, and then none has
    interval: 1m
    input_series:
      - series: demask_router_ready_shards{instance="a"}
        values: 0x40
      - series: demask_router_ready_shards{instance="b"}
        values: 1x20 0x20
    alert_rule_test:
      - {alertname: DemaskNoReadyShard, eval_time: 20m}
      - alertname: DemaskNoReadyShard
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No router has a ready shard. `demask status` says why.

  - name: callers make mistakes, and then the servers do
    interval: 1m
    input_series:
      - series: demask_router_requests_total{outcome="ok"}
        values: 0+90x40
      - series: demask_router_requests_total{outcome="invalid_argument"}
        values: 0+500x40
      - series: demask_router_requests_total{outcome="internal"}
        values: 0x20 10+10x20
    alert_rule_test:
      - {alertname: DemaskRequestsFail, eval_time: 20m}
      - alertname: DemaskRequestsFail
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The servers fail 10% of requests.

  - name: a tenant is at its limit, and then the servers are
    interval: 1m
    input_series:
      - series: demask_router_requests_total{outcome="ok"}
        values: 0+90x40
      - series: demask_router_requests_total{outcome="rate_limited"}
        values: 0+500x40
      - series: demask_router_requests_total{outcome="resource_exhausted"}
        values: 0x20 10+10x20
    alert_rule_test:
      - {alertname: DemaskOverloaded, eval_time: 20m}
      - alertname: DemaskOverloaded
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Full servers refuse 10% of requests. Add shards or routers.

  - name: half the requests begin to wait
    interval: 1m
    input_series:
      - series: demask_router_queue_seconds_bucket{model="m", le="2.5"}
        values: 0+100x20 2050+50x30
      - series: demask_router_queue_seconds_bucket{model="m", le="5.0"}
        values: 0+100x51
      - series: demask_router_queue_seconds_bucket{model="m", le="+Inf"}
        values: 0+100x51
    alert_rule_test:
      - {alertname: DemaskQueueIsSlow, eval_time: 20m}
      - alertname: DemaskQueueIsSlow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: Over 5% of requests for m wait more than 2.5 s in a queue. Add shards.

  - name: a burst passes, and then a queue stays
    interval: 1m
    input_series:
      - series: demask_shard_waiting{model="m"}
        values: 50x5 0x14 3x20
    alert_rule_test:
      - {alertname: DemaskQueueNeverEmpties, eval_time: 12m}
      - alertname: DemaskQueueNeverEmpties
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: Requests for m have been waiting for 10 minutes on end. Add shards.

  - name: half the blocks begin to come late
    interval: 1m
    input_series:
      - series: demask_router_block_gap_seconds_bucket{model="m", le="2.5"}
        values: 0+100x20 2050+50x30
      - series: demask_router_block_gap_seconds_bucket{model="m", le="5.0"}
        values: 0+100x51
      - series: demask_router_block_gap_seconds_bucket{model="m", le="+Inf"}
        values: 0+100x51
    alert_rule_test:
      - {alertname: DemaskStreamsStall, eval_time: 20m}
      - alertname: DemaskStreamsStall
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: Over 5% of the blocks of m come more than 2.5 s after the one before.

  - name: a cache fills
    interval: 1m
    input_series:
      - series: demask_shard_kv_use{instance="a"}
        values: 0.9x20 1x30
    alert_rule_test:
      - {alertname: DemaskKvCacheIsFull, eval_time: 20m}
      - alertname: DemaskKvCacheIsFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The KV cache of a is full. Add shards, or lower --max-running.

  - name: one shard fails, and later one does every minute
    interval: 1m
    input_series:
      - series: demask_router_failovers_total{model="m"}
        values: 0 40x29 41+1x30
    alert_rule_test:
      - {alertname: DemaskShardsKeepFailing, eval_time: 16m}
      - alertname: DemaskShardsKeepFailing
        eval_time: 55m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: Streams of m keep moving because shards fail.

  - name: a key file turns bad
    interval: 1m
    input_series:
      - series: demask_router_stale_credentials{instance="a"}
        values: 0x20 1x20
      - series: demask_shard_stale_credentials{instance="b"}
        values: 0x40
    alert_rule_test:
      - {alertname: DemaskBadCredentials, eval_time: 20m}
      - alertname: DemaskBadCredentials
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: A changed key, tenant or certificate file on a is bad, so the old ones stay in force.
