# The bundled demo model on two CPU shards. It needs no GPU, storage class or download.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
configMapGenerator:
  - name: demask-shard
    behavior: merge
    literals:
      - DEMASK_DEVICE=cpu
      - DEMASK_KV_TOKENS=32768 # the default is a share of the node's memory, not the pod's
      - OMP_NUM_THREADS=1
patches:
  - target: {kind: StatefulSet, name: demask-shard}
    patch: |-
      - {op: add, path: /spec/replicas, value: 2}
      - {op: remove, path: /spec/volumeClaimTemplates}
      - {op: remove, path: /spec/template/spec/tolerations}
      - {op: add, path: /spec/template/spec/volumes/-, value: {name: cache, emptyDir: {}}}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: 500m, memory: 1Gi}, limits: {memory: 2Gi}}
  - target: {kind: Deployment, name: demask-router}
    patch: |-
      - {op: replace, path: /spec/template/spec/containers/0/resources/requests, value: {cpu: 250m, memory: 256Mi}}
