"""The manifests before a real control plane.

It has no nodes, so pods are admitted but never start.
"""

import json
import os
import secrets
import subprocess
from contextlib import ExitStack
from copy import deepcopy

import pytest
import trustme
import yaml

from tests.deploy.manifests import K8S, ON_ONE_NODE, TOOLS, TWO_NODES, overlay
from tests.support.certificates import issue
from tests.support.checkpoints import PUBLISHED, needs_published
from tests.support.servers import free_port, wait_until


class ControlPlane(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._config, self._processes = folder, folder / "kubeconfig", {}

    def start(self):
        folder, token, port = self._folder, secrets.token_hex(), free_port()
        store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        tls = issue(folder, "api", "127.0.0.1")
        trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem.write_to_path(
            folder / "accounts.key"
        )
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": tls.ca}
        config = {
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        self._config.write_text(yaml.safe_dump(config))
        self._spawn(
            f"etcd --data-dir=store --unsafe-no-fsync --listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peers} --initial-advertise-peer-urls={peers}",
            f"--initial-cluster=default={peers}",
        )
        self._spawn(
            f"kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port} --tls-cert-file=api-cert.pem --tls-private-key-file=api-key.pem",
            "--endpoint-reconciler-type=none --token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            f"--service-account-issuer={cluster['server']} --service-cluster-ip-range=10.96.0.0/24",
        )
        wait_until(lambda: self.attempt("get", "--raw=/readyz").returncode == 0, seconds=120)
        self._spawn(
            "kube-controller-manager --kubeconfig=kubeconfig --secure-port=0 --leader-elect=false",
            "--controllers=deployment,replicaset,statefulset,serviceaccount,endpointslice",
        )

    def attempt(self, *arguments, stdin=None):
        for name, process in self._processes.items():
            assert process.poll() is None, (self._folder / f"{name}.log").read_text()[-3000:]
        options = [
            f"--kubeconfig={self._config}",
            f"--cache-dir={self._folder}/cache",
            "--warnings-as-errors",
        ]
        return subprocess.run(
            [TOOLS / "kubectl", *options, *arguments], input=stdin, capture_output=True, text=True
        )

    def kubectl(self, *arguments, stdin=None):
        result = self.attempt(*arguments, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def _spawn(self, *parts):
        name, *flags = " ".join(parts).split()
        with (self._folder / f"{name}.log").open("w") as log:
            process = subprocess.Popen(
                [TOOLS / name, *flags], cwd=self._folder, stdout=log, stderr=log
            )
        self._processes[name] = process
        self.callback(process.wait)
        self.callback(process.kill)


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with ControlPlane(tmp_path_factory.mktemp("control-plane")) as api:
        api.start()
        api.kubectl("apply", "-f", K8S / "base/namespace.yaml")  # a dry run would not create it
        yield api


@pytest.mark.parametrize("path", ["base", *(f"overlays/{name}" for name in ON_ONE_NODE)])
def test_dry_run_passes_without_a_warning(api, path):
    assert "statefulset.apps/demask-shard" in api.kubectl(
        "apply", "--dry-run=server", "-k", K8S / path
    )


@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        (
            "allowPrivilegeEscalation: false",
            "allowPrivilegeEscalation: true",
            "violate PodSecurity",
        ),
        ("startupProbe:", "startUpProbe:", "unknown field"),
    ],
)
def test_dry_run_catches_a_mistake(api, right, wrong, complaint):
    broken = yaml.safe_dump_all(overlay("cpu-demo").objects).replace(right, wrong)
    result = api.attempt("apply", "--dry-run=server", "-f-", stdin=broken)
    assert result.returncode != 0 and complaint in result.stderr


@pytest.mark.parametrize(
    ("name", "tls"), [*((name, False) for name in ON_ONE_NODE), ("llada2-flash", True)]
)
def test_pods_are_admitted_and_selectors_find_the_right_ones(api, tmp_path, name, tls):
    namespace = f"{name}-with-tls" if tls else name
    own = {
        "namespace": namespace,
        "resources": [os.path.relpath(K8S / "overlays" / name, tmp_path)],
        "components": [os.path.relpath(K8S / "components/tls", tmp_path)] if tls else [],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(own))
    api.kubectl("apply", "-k", tmp_path)

    def get(*arguments):
        return json.loads(api.kubectl("get", "--namespace", namespace, "--output=json", *arguments))

    def selected(labels):
        pods = get("pods", "--selector", ",".join(map("=".join, labels.items())))["items"]
        return {pod["spec"]["containers"][0]["name"] for pod in pods}

    assert (
        get("namespace", namespace)["metadata"]["labels"]["pod-security.kubernetes.io/enforce"]
        == "restricted"
    )
    wait_until(lambda: selected({"app.kubernetes.io/name": "demask"}) == {"router", "shard"})
    for role, service in [("router", "demask"), ("shard", "demask-shards")]:
        assert selected(get("service", service)["spec"]["selector"]) == {role}
        assert selected(get("pdb", f"demask-{role}")["spec"]["selector"]["matchLabels"]) == {role}
    scaled = get("hpa", "demask-router")["spec"]["scaleTargetRef"]
    assert selected(get(scaled["kind"], scaled["name"])["spec"]["selector"]["matchLabels"]) == {
        "router"
    }

    policy = get("networkpolicy", "demask-shard")["spec"]
    assert selected(policy["podSelector"]["matchLabels"]) == {"shard"}
    peers = {port["port"]: rule["from"] for rule in policy["ingress"] for port in rule["ports"]}
    assert peers.keys() == {overlay(name).port("shard", port) for port in ("grpc", "metrics")}
    (peer,) = peers[overlay(name).port("shard", "grpc")]
    assert peer.keys() == {"podSelector"} and selected(peer["podSelector"]["matchLabels"]) == {
        "router"
    }


def test_the_autoscaling_component_is_accepted_and_finds_the_shards(api, tmp_path):
    own = {
        "namespace": "scaling",
        "resources": [os.path.relpath(K8S / "overlays/llada2-mini", tmp_path)],
        "components": [os.path.relpath(K8S / "components/autoscaling", tmp_path)],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(own))
    api.kubectl("apply", "-k", tmp_path)
    get = ["get", "--namespace=scaling", "--output=json"]
    target = json.loads(api.kubectl(*get, "hpa", "demask-shard"))["spec"]["scaleTargetRef"]
    scale = json.loads(api.kubectl(*get, target["kind"], target["name"], "--subresource=scale"))
    assert "app.kubernetes.io/component=shard" in scale["status"]["selector"]


def test_a_shards_address_is_published_while_it_loads_and_while_it_stops(api, tmp_path):
    resources = [os.path.relpath(K8S / "overlays/llada2-mini", tmp_path)]
    own = {"namespace": "publishing", "resources": resources}
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(own))
    api.kubectl("apply", "-k", tmp_path)
    pod = ["--namespace=publishing", "pod/demask-shard-0"]
    wait_until(lambda: api.attempt("get", *pod).returncode == 0)

    def conditions():
        """Those of each endpoint. Cluster DNS gives the addresses that are `ready` here."""
        selector = "--selector=kubernetes.io/service-name=demask-shards"
        found = api.kubectl("get", "endpointslices", "--namespace=publishing", selector, "-ojson")
        return [
            endpoint["conditions"]
            for item in json.loads(found)["items"]
            for endpoint in item["endpoints"] or []
        ]

    # The test reports the pod's address in place of a kubelet. Nothing connects to it.
    status = {"phase": "Running", "podIP": "192.0.2.1", "podIPs": [{"ip": "192.0.2.1"}]}
    api.kubectl("patch", *pod, "--subresource=status", "--patch", json.dumps({"status": status}))
    wait_until(conditions)
    assert conditions() == [{"ready": True, "serving": False, "terminating": False}]

    # A pod without a node would vanish at once, so a finalizer stands in for the pause.
    held = {"metadata": {"finalizers": ["example.com/pause"]}}
    api.kubectl("patch", *pod, "--patch", json.dumps(held))
    api.kubectl("delete", *pod, "--wait=false")
    wait_until(lambda: conditions() == [{"ready": True, "serving": False, "terminating": True}])


@needs_published
def test_a_shard_on_two_nodes_is_accepted_and_routers_find_only_its_first(api):
    api.kubectl("apply", "--server-side", "-f", PUBLISHED / "kubernetes/leaderworkersets.yaml")
    wait_until(lambda: api.attempt("get", "leaderworkersets").returncode == 0)
    accepted = api.kubectl("apply", "--dry-run=server", "-k", K8S / "overlays" / TWO_NODES)
    assert "leaderworkerset.x-k8s.io/demask-shard" in accepted and "statefulset" not in accepted

    # The controller does not run here, so the test makes pods as it would.
    manifests = overlay(TWO_NODES)
    group = manifests.get("LeaderWorkerSet", "demask-shard")["spec"]["leaderWorkerTemplate"]
    assert str(group["size"]) == manifests.environment("shard")["DEMASK_NNODES"]
    api.kubectl("create", "serviceaccount", "node", "--namespace=demask")
    for index in range(group["size"]):
        pod = deepcopy(group["workerTemplate"]) | {"apiVersion": "v1", "kind": "Pod"}
        pod["metadata"] |= {"name": f"node-{index}", "namespace": "demask"}
        pod["metadata"]["labels"] |= {
            "leaderworkerset.sigs.k8s.io/name": "demask-shard",
            "leaderworkerset.sigs.k8s.io/worker-index": str(index),
        }
        pod["spec"]["serviceAccountName"] = "node"
        for claim in group["volumeClaimTemplates"]:
            pod["spec"]["volumes"].append({"name": claim["metadata"]["name"], "emptyDir": {}})
        api.kubectl("create", "-f-", stdin=yaml.safe_dump(pod))

    def selected(labels):
        selector = ",".join(map("=".join, labels.items()))
        return api.kubectl("get", "pods", "--namespace=demask", "-oname", "-l", selector).split()

    assert selected(manifests.get("Service", "demask-shards")["spec"]["selector"]) == ["pod/node-0"]
    policy = manifests.get("NetworkPolicy", "demask-nodes")["spec"]
    [[peer]] = [rule["from"] for rule in policy["ingress"]]
    for selector in (policy["podSelector"], peer["podSelector"]):
        assert selected(selector["matchLabels"]) == ["pod/node-0", "pod/node-1"]
