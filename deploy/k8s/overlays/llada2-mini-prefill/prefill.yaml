apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: demask-prefill
  labels:
    app.kubernetes.io/name: demask
spec:
  serviceName: demask-shards
  podManagementPolicy: Parallel
  selector:
    matchLabels: &labels
      app.kubernetes.io/name: demask
      app.kubernetes.io/component: shard
      demask-role: prefill
  template:
    metadata:
      labels: *labels
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec: {} # kustomization.yaml fills in this and the next.
  volumeClaimTemplates: []
---
# NIXL chooses its own ports, and asks for no key. So shards may reach each other on any port, and nobody else may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: demask-pages
  labels:
    app.kubernetes.io/name: demask
spec:
  podSelector: &shards
    matchLabels:
      app.kubernetes.io/name: demask
      app.kubernetes.io/component: shard
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *shards
