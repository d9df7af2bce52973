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
      # main can move between two pods' starts. To pin the weights, replace it with the 40 digits that end a shard's
      # log line "... at revision main is commit ...".
      - DEMASK_REVISION=main
