# TLS and API keys for callers, and mutual TLS between routers and shards. docs/kubernetes.md lists the three Secrets.
# Probes are unaffected: they use the health port, which stays in plain text and serves nothing else.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: demask-router
    behavior: merge
    literals:
      - DEMASK_TLS_CERT=/etc/demask/tls/tls.crt
      - DEMASK_TLS_KEY=/etc/demask/tls/tls.key
      - DEMASK_API_KEY_FILE=/etc/demask/api-keys/keys
      - DEMASK_SHARD_CA=/etc/demask/internal-tls/ca.crt
      - DEMASK_SHARD_CERT=/etc/demask/internal-tls/tls.crt
      - DEMASK_SHARD_KEY=/etc/demask/internal-tls/tls.key
  - name: demask-shard
    behavior: merge
    literals:
      - DEMASK_TLS_CERT=/etc/demask/internal-tls/tls.crt
      - DEMASK_TLS_KEY=/etc/demask/internal-tls/tls.key
      - DEMASK_TLS_CLIENT_CA=/etc/demask/internal-tls/ca.crt
patches:
  - path: router.yaml
  - path: shard.yaml
