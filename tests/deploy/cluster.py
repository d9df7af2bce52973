"""Runs rendered pods as local processes, in place of kubelet and kube-proxy.

Each has a loopback address of its own.
"""

import itertools
import random
import select
import socket
import socketserver
import subprocess
import threading
import time
import urllib.request
from contextlib import ExitStack, suppress
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.dns import FakeDns
from tests.support.servers import is_serving, wait_until

DIRECT = urllib.request.ProxyHandler({})


class Pod:
    def __init__(self, cluster, role, ip, settings):
        self.role, self.ip, self._manifests = role, ip, cluster.manifests
        self._container, image = cluster.manifests.container(role), cluster.images[role]
        root = cluster.folder / ip
        root.mkdir()
        mounts = cluster.manifests.mounts(role)
        for path, volume in mounts.items():
            (folder := root / path.lstrip("/")).mkdir(parents=True)
            if "secret" in volume:
                for name, content in cluster.secrets[volume["secret"]["secretName"]].items():
                    (folder / name).write_text(content)

        environment = {"TMPDIR": "/tmp"} | image.environment | cluster.manifests.environment(role)
        for name, value in environment.items():
            if name != "PATH" and any(Path(value).is_relative_to(path) for path in mounts):
                environment[name] = f"{root}{value}"
        assert environment["DEMASK_HOST"] == "0.0.0.0"
        environment |= {"DEMASK_HOST": ip} | cluster.dns.environment | settings

        command = self._container.get("command", image.entrypoint) + self._container["args"]
        self._log = root / "log"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                command, env=environment, cwd=root, stdout=log, stderr=log
            )

    def address(self, port):
        return f"{self.ip}:{self._manifests.port(self.role, port)}"

    def passes(self, probe):
        assert self.process.poll() is None, self._log.read_text()
        check = self._container[f"{probe}Probe"]["grpc"]
        return is_serving(f"{self.ip}:{check['port']}", check.get("service", ""))

    def wait_ready(self):
        for probe in ("startup", "readiness"):
            wait_until(lambda probe=probe: self.passes(probe), seconds=120)
        assert self.passes("liveness")

    def metric(self, name, **labels):
        with urllib.request.build_opener(DIRECT).open(
            f"http://{self.address('metrics')}/metrics"
        ) as page:
            families = text_string_to_metric_families(page.read().decode())
        samples = [sample for family in families for sample in family.samples]
        named = [sample for sample in samples if sample.name == f"demask_{self.role}_{name}"]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())

    def answered(self):
        return self.metric("requests_total", outcome="ok")

    def terminate(self, pause_scale=1):
        """As kubelet does, with the preStop pause times `pause_scale`. Returns the exit status."""
        pause = self._manifests.pause(self.role)
        time.sleep(pause * pause_scale)
        self.process.terminate()
        return self.process.wait(
            self._manifests.pod(self.role)["spec"]["terminationGracePeriodSeconds"] - pause
        )

    def close(self):
        self.process.kill()
        self.process.wait()
        print(f"{self.role} {self.ip}:", *self._log.read_text().splitlines()[-20:], sep="\n")


class ServicePort(socketserver.ThreadingTCPServer):
    """Gives each new connection to the next endpoint, where it stays."""

    daemon_threads = allow_reuse_address = True

    def __init__(self, ip, port, endpoints):
        super().__init__((ip, port["port"]), None)
        self.address = f"{ip}:{port['port']}"
        self._target, self._endpoints, self._turns = (
            port["targetPort"],
            endpoints,
            itertools.count(),
        )
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, caller, _):
        endpoints = list(self._endpoints)
        host, port = endpoints[next(self._turns) % len(endpoints)].address(self._target).split(":")
        with suppress(ConnectionError), socket.create_connection((host, port)) as pod:
            while True:
                for source in select.select([caller, pod], [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    (pod if source is caller else caller).sendall(data)

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class Cluster(ExitStack):
    """`routers` are the endpoints of the Service, whose addresses are in `service` by port name."""

    def __init__(self, manifests, images, folder, secrets=None):
        super().__init__()
        self.manifests, self.images, self.folder, self.secrets = manifests, images, folder, secrets
        self.dns, self.routers = FakeDns(folder), []
        network = (
            f"127.{random.SystemRandom().randrange(1, 255)}.{random.SystemRandom().randrange(255)}"
        )
        self._ips = (f"{network}.{host}" for host in itertools.count(1))
        ip, ports = next(self._ips), manifests.get("Service", "demask")["spec"]["ports"]
        self.service = {
            port["name"]: self.enter_context(ServicePort(ip, port, self.routers)).address
            for port in ports
        }

    def start(self, role, **settings):
        pod = Pod(self, role, next(self._ips), settings)
        self.callback(pod.close)
        return pod

    def publish(self, *shards, cached_for=0):
        """Makes them the addresses of the headless Service, whether they are ready or not.

        Routers get the previous answer for `cached_for` more seconds.
        """
        (service,) = filter(_is_headless, self.manifests.objects)
        assert service["spec"]["publishNotReadyAddresses"]
        record = [service["metadata"]["name"], *(shard.ip for shard in shards)]
        if cached_for:
            expiry = threading.Timer(cached_for, self.dns.set, record)
            self.callback(expiry.cancel)
            expiry.start()
        else:
            self.dns.set(*record)

    def expose(self, router):
        router.wait_ready()
        self.routers.append(router)


def _is_headless(item):
    return item["kind"] == "Service" and item["spec"].get("clusterIP") == "None"
