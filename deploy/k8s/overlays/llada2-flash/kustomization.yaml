# LLaDA2.0-flash, 206 GB in bfloat16. Each shard takes four 80 GB GPUs of one node, each with a quarter of the experts.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
configMapGenerator:
  - name: demask-shard
    behavior: merge
    literals:
      - DEMASK_MODEL=inclusionAI/LLaDA2.0-flash
      # main can move between two pods' starts. To pin the weights, replace it with the 40 digits that end a shard's
      # log line "... at revision main is commit ...".
      - DEMASK_REVISION=main
      - DEMASK_TP=4
      - DEMASK_EP=4
patches:
  - target: {kind: StatefulSet, name: demask-shard}
    patch: |-
      - {op: replace, path: /spec/volumeClaimTemplates/0/spec/resources/requests/storage, value: 300Gi}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value: {requests: {cpu: "12", memory: 64Gi}, limits: {memory: 256Gi, nvidia.com/gpu: 4}}
