# LLaDA2.0-mini. Each shard takes one GPU of 48 GB or more.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../../base
configMapGenerator:
  - name: demask-shard
    behavior: merge
    literals:
      - DEMASK_MODEL=inclusionAI/LLaDA2.0-mini
      # Replace main with the commit that a shard logs, so that later pods load the same weights.
      - DEMASK_REVISION=main
