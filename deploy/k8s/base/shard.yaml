# A StatefulSet gives each shard a cache that outlives its pod, and updates without needing a spare GPU.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: demask-shard
spec: # no replicas: it starts with one, and applying again does not undo `kubectl scale`
  serviceName: demask-shards
  podManagementPolicy: Parallel
  # This spaces the update of older pods that have no preStop pause. Evictions ignore it, as does Kubernetes before 1.34.
  minReadySeconds: 40
  selector:
    matchLabels:
      app.kubernetes.io/component: shard
  template:
    metadata:
      labels:
        app.kubernetes.io/component: shard
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # the routers' Service would inject DEMASK_PORT=tcp://...
      terminationGracePeriodSeconds: 120 # the preStop pause, DEMASK_DRAIN_TIMEOUT and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: shard
          image: demask-shard:0.1.0
          args: [shard]
          envFrom:
            - configMapRef: {name: demask-shard}
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: demask-hub, key: token, optional: true}
          ports:
            - {name: grpc, containerPort: 50052}
            - {name: health, containerPort: 8086}
            - {name: metrics, containerPort: 9090}
          startupProbe: # an hour to download, load and warm up; a restart keeps the files that have arrived
            grpc: {port: 8086}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 720
          readinessProbe:
            grpc: {port: 8086}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 8086, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # An update or a node drain stops this shard as soon as the one before it is ready again. That one has a new
            # address, which cached DNS answers can hide from routers for 30 s, so this one serves on for longer.
            preStop:
              sleep: {seconds: 45}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: tmp
          emptyDir: {}
        - name: shm # a container's own 64 MB is too little for NCCL
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
  volumeClaimTemplates:
    - metadata:
        name: cache
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: demask-shards
spec:
  clusterIP: None # the name resolves to every shard, and routers choose among them
  # Routers ask each shard whether it is ready. So they can learn its address while it loads, and keep it
  # during its preStop pause.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: shard
  ports:
    - {name: grpc, port: 50052, targetPort: grpc}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: demask-shard
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: shard
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: demask-shard
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: shard
  policyTypes: [Ingress]
  ingress: # probes need no rule: a pod's own node can always reach it
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/component: router
      ports:
        - port: 50052
    - from: # nobody, until you label your monitoring namespace
        - namespaceSelector:
            matchLabels:
              demask-metrics: allowed
      ports:
        - port: 9090
