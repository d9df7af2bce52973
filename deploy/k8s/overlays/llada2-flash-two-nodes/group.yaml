apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: demask-shard
  labels:
    app.kubernetes.io/name: demask
spec:
  startupPolicy: LeaderCreated # Node 0 cannot become ready before the others have joined it.
  leaderWorkerTemplate:
    size: 2
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate: {} # kustomization.yaml fills in these two.
    volumeClaimTemplates: []
---
# NCCL and gloo choose their own ports, so the nodes may reach each other on any. No other pod may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: demask-nodes
  labels:
    app.kubernetes.io/name: demask
spec:
  podSelector:
    matchLabels:
      leaderworkerset.sigs.k8s.io/name: demask-shard
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              leaderworkerset.sigs.k8s.io/name: demask-shard
