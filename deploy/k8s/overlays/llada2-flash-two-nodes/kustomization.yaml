# LLaDA2.0-flash on two nodes with two 80 GB GPUs each. It needs the LeaderWorkerSet controller.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: demask
resources:
  - ../llada2-flash
  - group.yaml
configurations:
  - references.yaml
configMapGenerator:
  - name: demask-shard
    behavior: merge
    literals:
      - DEMASK_NNODES=2
patches:
  - path: pod.yaml
  - target: {kind: Service, name: demask-shards}
    patch: |- # Only node 0 of each shard takes requests.
      - {op: add, path: /spec/selector/leaderworkerset.sigs.k8s.io~1worker-index, value: "0"}

# The pods are those of the other overlays. Their StatefulSet lends its templates, and is then left out.
replacements:
  - source: {kind: StatefulSet, fieldPath: spec.template}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths: [spec.leaderWorkerTemplate.workerTemplate]
  - source: {kind: StatefulSet, fieldPath: spec.volumeClaimTemplates}
    targets:
      - select: {kind: LeaderWorkerSet}
        fieldPaths: [spec.leaderWorkerTemplate.volumeClaimTemplates]
