apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: demask-shard
  namespace: demask
  labels:
    app.kubernetes.io/name: demask
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: demask-shard}
  minReplicas: 1
  maxReplicas: 8
  # The metric that asks for the most shards wins. An empty queue says nothing of how full the shards are, so by itself
  # it would remove shards that are needed. The other two prevent that.
  metrics:
    - type: Pods
      pods:
        metric: {name: demask_shard_waiting}
        target: {type: AverageValue, averageValue: "4"}
    - type: Pods
      pods:
        metric: {name: demask_shard_running}
        target: {type: AverageValue, averageValue: "96"} # three quarters of --max-running
    - type: Pods
      pods:
        metric: {name: demask_shard_kv_use}
        target: {type: AverageValue, averageValue: 800m}
  behavior:
    scaleUp: # The queue stays long while a new shard loads, which is no reason to add another.
      policies:
        - {type: Pods, value: 2, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: 900
      policies:
        - {type: Pods, value: 1, periodSeconds: 300}
