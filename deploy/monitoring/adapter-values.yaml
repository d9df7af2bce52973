# Values for prometheus-adapter's Helm chart. They publish the metrics that components/autoscaling reads.
rules:
  custom:
    - seriesQuery: '{__name__=~"demask_shard_(waiting|running|kv_use)",namespace!="",pod!=""}'
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      # A shard takes minutes to start, so a burst that is over by then should add none.
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[2m]))
