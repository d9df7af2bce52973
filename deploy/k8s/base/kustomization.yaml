apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: demask
resources:
  - namespace.yaml
  - router.yaml
  - shard.yaml
labels:
  - pairs:
      app.kubernetes.io/name: demask
    includeSelectors: true

# Any flag can be set here or in an overlay. A change renames the ConfigMap, which rolls the pods.
configMapGenerator:
  - name: demask-router
    literals:
      - DEMASK_SHARD_DNS=demask-shards:50052
      - DEMASK_PORT=50051
      - DEMASK_HTTP_PORT=8000
      - DEMASK_HEALTH_PORT=8086
      - DEMASK_METRICS_PORT=9090
      - DEMASK_MAX_CONNECTION_AGE=20
      - DEMASK_DRAIN_TIMEOUT=120
      - DEMASK_LOG_FORMAT=json
  - name: demask-shard
    literals:
      - DEMASK_DEVICE=cuda # not 'auto', so that a missing driver is an error and not a slow shard
      - DEMASK_PORT=50052
      - DEMASK_HEALTH_PORT=8086
      - DEMASK_METRICS_PORT=9090
      - DEMASK_DRAIN_TIMEOUT=60
      - DEMASK_LOG_FORMAT=json
      - OMP_NUM_THREADS=2 # per rank; the pod has no CPU limit, so the default would count the node's cores
