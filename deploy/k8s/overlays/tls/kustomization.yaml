# The CPU demo with TLS and API keys. The component fits any other overlay as well.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cpu-demo
components:
  - ../../components/tls
