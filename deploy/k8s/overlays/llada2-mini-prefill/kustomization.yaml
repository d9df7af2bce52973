# LLaDA2.0-mini, with one more shard that reads the long prompts. Each takes one GPU of 48 GB or more.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: demask
resources:
  - ../llada2-mini
  - prefill.yaml

# A prefill pod is a shard's pod with other arguments. It keeps a shard's labels, so routers find it.
replacements:
  - source: {kind: StatefulSet, name: demask-shard, fieldPath: spec.template.spec}
    targets:
      - select: {kind: StatefulSet, name: demask-prefill}
        fieldPaths: [spec.template.spec]
  - source: {kind: StatefulSet, name: demask-shard, fieldPath: spec.volumeClaimTemplates}
    targets:
      - select: {kind: StatefulSet, name: demask-prefill}
        fieldPaths: [spec.volumeClaimTemplates]
  - sourceValue: --role=prefill
    targets:
      - select: {kind: StatefulSet, name: demask-prefill}
        fieldPaths: [spec.template.spec.containers.0.args.1]
        options: {create: true}
