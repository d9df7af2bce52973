"""Two hosts, as network namespaces. `make test-hosts` starts pytest in the first."""

import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import wait_until

FIRST_IP, SECOND_IP = "192.0.2.1", "192.0.2.2"


def ip(arguments, inside=()):
    subprocess.run([*inside, "ip", *arguments.split()], check=True)


class SecondHost:
    def __init__(self, pid, folder):
        self._inside = ["nsenter", "--target", str(pid), "--net"]
        self.python = folder / "python"
        self.python.write_text(f'#!/bin/sh\nexec {" ".join(self._inside)} {sys.executable} "$@"\n')
        self.python.chmod(0o755)
        ip(f"link add first type veth peer name second netns {pid}")
        for name, address, inside in [("first", FIRST_IP, ()), ("second", SECOND_IP, self._inside)]:
            ip(f"address add {address}/24 dev {name}", inside)
            ip(f"link set {name} up", inside)
            ip("link set lo up", inside)

    def cut_link(self):
        """Neither side is told: packets just stop arriving."""
        ip("address flush dev second", self._inside)


@pytest.fixture(scope="session", autouse=True)
def in_a_namespace():
    interfaces = {name for _, name in socket.if_nameindex()}
    is_private = Path("/proc/net/route").read_text().count("\n") <= 1
    assert is_private, f"run these with `make test-hosts`, and not on a network with {interfaces}"


@pytest.fixture
def second_host(tmp_path):
    with subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE) as holder:
        own = Path("/proc/self/ns/net").readlink()
        wait_until(lambda: Path(f"/proc/{holder.pid}/ns/net").readlink() != own)
        yield SecondHost(holder.pid, tmp_path)
        ip("link delete first")
