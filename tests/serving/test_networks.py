"""Proxies, address families, and variables that a cluster sets."""

import re
import socket
import socketserver
import subprocess
import sys
import threading

import pytest

from demask import Client, DemaskError
from demask.channels import is_this_machine
from tests.support.checkpoints import reference_flags
from tests.support.servers import Server, free_port, run_demask, wait_until

OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@pytest.fixture(params=["http_proxy", "https_proxy", "grpc_proxy"])
def proxied(request, demo, monkeypatch):
    """Names a proxy that refuses everything, and gives the targets that it was asked for."""
    targets = []

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            targets.extend(self.rfile.readline().decode().split()[1:2])
            self.wfile.write(b"HTTP/1.0 403 Forbidden\r\n\r\n")

    for name in ("no_proxy", "no_grpc_proxy", "http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as proxy:
        monkeypatch.setenv(request.param, f"http://127.0.0.1:{proxy.server_address[1]}")
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield targets
        proxy.shutdown()


def test_only_a_remote_client_uses_the_proxy(demo, proxied):
    with Server("router", shard=(demo.shard.address,)) as router:
        port = router.address.rpartition(":")[2]
        for host in ("127.0.0.1", "localhost", "dns:///localhost", "ipv4:127.0.0.1"):
            with Client(f"{host}:{port}") as client:
                assert client.generate([5], max_tokens=1, ignore_eos=True).token_ids
    assert not proxied
    with Client("demask.invalid:443") as client, pytest.raises(DemaskError):
        client.model_info(timeout=60)
    assert set(proxied) == {"demask.invalid:443"}


@pytest.mark.parametrize("host", ["[::1]", "[::]", "0.0.0.0", "LocalHost.", "[::ffff:127.0.0.2]"])
def test_spellings_of_this_machine(host):
    assert is_this_machine(f"{host}:1") and is_this_machine(f"dns:///{host}:1")
    assert not is_this_machine("localhost.demask.invalid:1")


def print_reachable_ports(host):
    """Runs in a network namespace of its own, where a wildcard address exposes nothing."""
    ports = {"port": 7001, "http_port": 7002, "health_port": 7003, "metrics_port": 7004}
    with Server("router", shard=("127.0.0.1:7000",), host=host, **ports) as router:
        wait_until(lambda: "OpenAI API on" in router.log)
        for ip in ("127.0.0.1", "::1"):
            for port in ports.values():
                try:
                    socket.create_connection((ip, port)).close()
                except ConnectionRefusedError:
                    continue
                print("reached", ip)


@pytest.mark.parametrize(
    ("host", "ips"),
    [("0.0.0.0", ["127.0.0.1", "::1"]), ("::", ["127.0.0.1", "::1"]), ("::1", ["::1"])],
)
def test_all_ports_answer_on_the_same_address_families(host, ips):
    python = [*OWN_NETWORK, sys.executable, "-c"]
    has_ipv6 = "import socket; socket.create_server(('::1', 0), family=socket.AF_INET6)"
    try:
        subprocess.run([*python, has_ipv6], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs network namespaces with IPv6")
    script = f"from {__name__} import print_reachable_ports; print_reachable_ports({host!r})"
    result = subprocess.run([*python, script], capture_output=True, text=True)
    assert re.findall(r"reached (\S+)", result.stdout) == sorted(4 * ips), result.stderr


def test_the_variables_of_a_kubernetes_service_are_ignored(demo):
    names = ["DEMASK_PORT", "DEMASK_HTTP_PORT", "DEMASK_HEALTH_PORT", "DEMASK_METRICS_PORT"]
    links = dict.fromkeys(names, "tcp://127.0.0.1:80")
    with Server("router", links, shard=(demo.shard.address,)) as router:
        assert router.address
        assert all(f"{name} is ignored" in router.log for name in names)


@pytest.mark.parametrize(
    ("name", "value"),
    [("DEMASK_PORT", "http"), ("DEMASK_MAX_REQUESTS", "0"), ("DEMASK_SHARD", "nowhere")],
)
def test_a_bad_variable_is_named(name, value):
    result = run_demask("router", environment={name: value})
    assert result.returncode == 2 and f"set by {name}" in result.stderr.decode()


def test_a_named_shard_is_found_again_at_a_new_address(tmp_path):
    """gRPC looks names up itself, so the router gets a hosts file in a mount namespace."""
    hosts, port = tmp_path / "hosts", free_port()
    hosts.write_text("127.0.0.2 shard.test\n")
    python = tmp_path / "python"
    python.write_text(
        "#!/bin/sh\n"
        f"exec unshare -rm sh -c 'mount --bind {hosts} /etc/hosts && exec \"$@\"' - "
        f'{sys.executable} "$@"\n'
    )
    python.chmod(0o755)
    if subprocess.run([python, "-c", ""], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")

    with (
        Server("shard", **reference_flags("llada2", host="127.0.0.2", port=port)) as old,
        Server("shard", **reference_flags("llada2", host="127.0.0.3", port=port)) as new,
    ):
        assert old.address
        assert new.address
        # gRPC's own pause between look-ups, 30 s, would outlast the request's wait.
        with (
            Server("router", python=python, shard=f"shard.test:{port}", shard_wait=15) as router,
            Client(router.address) as client,
        ):
            old.stop()
            hosts.write_text("127.0.0.3 shard.test\n")
            assert len(client.generate([1], max_tokens=4, ignore_eos=True).token_ids) == 4
