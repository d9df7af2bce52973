# Kustomize does not know this kind, so it is told where a renamed ConfigMap or an image appears in it.
nameReference:
  - kind: ConfigMap
    version: v1
    fieldSpecs:
      - kind: LeaderWorkerSet
        path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/envFrom/configMapRef/name
images:
  - kind: LeaderWorkerSet
    path: spec/leaderWorkerTemplate/workerTemplate/spec/containers/image
