# Scales the shards on their queue. It needs prometheus-adapter, with deploy/monitoring/adapter-values.yaml.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - shard.yaml
