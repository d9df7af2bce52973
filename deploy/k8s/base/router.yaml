apiVersion: apps/v1
kind: Deployment
metadata:
  name: demask-router
spec: # no replicas: the autoscaler owns that number
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels:
      app.kubernetes.io/component: router
  template:
    metadata:
      labels:
        app.kubernetes.io/component: router
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9090"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # the Service below would inject DEMASK_PORT=tcp://...
      terminationGracePeriodSeconds: 160 # the preStop pause, DEMASK_DRAIN_TIMEOUT and time to exit
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/component: router
      containers:
        - name: router
          image: demask-router:0.1.0
          args: [router]
          envFrom:
            - configMapRef: {name: demask-router}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: http, containerPort: 8000}
            - {name: health, containerPort: 8086}
            - {name: metrics, containerPort: 9090}
          startupProbe: # not readiness: a router is not ready until a shard is, which may take an hour
            grpc: {port: 8086, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          readinessProbe:
            grpc: {port: 8086}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            grpc: {port: 8086, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            preStop: # outlasts DEMASK_MAX_CONNECTION_AGE, so callers have moved before new requests are refused
              sleep: {seconds: 30}
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: demask
spec:
  selector:
    app.kubernetes.io/component: router
  ports:
    - {name: grpc, port: 50051, targetPort: grpc}
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: demask-router
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: demask-router}
  minReplicas: 2
  maxReplicas: 16
  metrics:
    - type: Resource
      resource:
        name: cpu # a router is one event loop, so it is full at about the one core that it requests
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: demask-router
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: router
