"""Rendered kustomizations."""

import subprocess
from functools import cache
from pathlib import Path

import yaml

ROOT = Path(__file__).parents[2]
TOOLS = ROOT / ".tools/kubernetes/bin"
K8S = ROOT / "deploy/k8s"
OVERLAYS = sorted(folder.name for folder in (K8S / "overlays").iterdir())
TWO_NODES = "llada2-flash-two-nodes"
ON_ONE_NODE = [name for name in OVERLAYS if name != TWO_NODES]
DNS_CACHE_SECONDS = 30  # the `ttl` and `cache` of Kubernetes' default CoreDNS configuration


class Manifests:
    def __init__(self, folder):
        assert TOOLS.is_dir(), "`make test-deploy` installs the tools that these tests need"
        rendered = subprocess.run(
            [TOOLS / "kubectl", "kustomize", folder], capture_output=True, text=True
        )
        assert (rendered.returncode, rendered.stderr) == (0, "")
        self.objects = list(yaml.safe_load_all(rendered.stdout))

    def get(self, kind, name):
        (found,) = (
            item
            for item in self.objects
            if (item["kind"], item["metadata"]["name"]) == (kind, name)
        )
        return found

    def pod(self, role):
        if role == "shard" and any(item["kind"] == "LeaderWorkerSet" for item in self.objects):
            group = self.get("LeaderWorkerSet", "demask-shard")
            return group["spec"]["leaderWorkerTemplate"]["workerTemplate"]
        return self.get({"router": "Deployment", "shard": "StatefulSet"}[role], f"demask-{role}")[
            "spec"
        ]["template"]

    def container(self, role):
        (container,) = self.pod(role)["spec"]["containers"]
        return container

    def pause(self, role):
        """The seconds between a pod's deletion and its SIGTERM."""
        return self.container(role)["lifecycle"]["preStop"]["sleep"]["seconds"]

    def environment(self, role):
        """As it is while the optional Secrets are absent."""
        container, variables = self.container(role), {}
        for source in container["envFrom"]:
            variables |= self.get("ConfigMap", source["configMapRef"]["name"])["data"]
        for entry in container.get("env", []):
            if "value" in entry:
                variables[entry["name"]] = entry["value"]
            elif "fieldRef" not in entry["valueFrom"]:
                assert entry["valueFrom"]["secretKeyRef"]["optional"]
        return variables

    def mounts(self, role):
        """Volumes by mount path; one from a claim template is empty."""
        volumes = {volume["name"]: volume for volume in self.pod(role)["spec"].get("volumes", [])}
        mounts = self.container(role).get("volumeMounts", [])
        return {mount["mountPath"]: volumes.get(mount["name"], {}) for mount in mounts}

    def port(self, role, name):
        return next(
            port["containerPort"] for port in self.container(role)["ports"] if port["name"] == name
        )


@cache
def overlay(name):
    return Manifests(K8S / "overlays" / name)
