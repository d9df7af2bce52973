apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: demask-shard
  namespace: demask
  annotations:
    config.kubernetes.io/local-config: "true"
spec:
  template:
    spec:
      containers:
        - name: shard
          args: [shard, "--dist-init-addr=$(LWS_LEADER_ADDRESS):29500"]
          env:
            - name: DEMASK_NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']
            - name: DEMASK_DIST_KEY
              valueFrom:
                secretKeyRef: {name: demask-nodes, key: key, optional: true}
          resources:
            requests: {cpu: "6", memory: 32Gi}
            limits: {memory: 128Gi, nvidia.com/gpu: 2}
