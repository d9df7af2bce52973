"""Key files, SIGHUP, and a log that is JSON throughout."""

import http.client
import json
import re
import signal
import ssl
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from demask import Client, DemaskError, Tls
from demask_common.security import SecurityOptions
from tests.support.certificates import issue
from tests.support.servers import Server, Stack, free_port, run_demask, user, wait_until

SORT, SORTED = user("Sort 5, 3, 9, 1"), "1, 3, 5, 9"


@pytest.fixture
def guarded(demo, tmp_path):
    """A router with mutual TLS and keys. `old` is a copy of the certificates that it has read."""
    old = issue(tmp_path, "old", "127.0.0.1")
    for kind in ("ca", "cert", "key"):
        (tmp_path / f"live-{kind}.pem").write_bytes((tmp_path / f"old-{kind}.pem").read_bytes())
    keys = tmp_path / "keys"
    keys.write_text("sk-old  # alice\n")
    files = {
        "tls_cert": tmp_path / "live-cert.pem",
        "tls_key": tmp_path / "live-key.pem",
        "tls_client_ca": tmp_path / "live-ca.pem",
        "api_key_file": keys,
    }
    flags = {"http_port": 0, "metrics_port": 0, "log_format": "json"}
    with Server("router", shard=demo.shard.address, **files, **flags) as router:
        assert router.address
        yield SimpleNamespace(router=router, old=old, keys=keys)
        assert all(json.loads(line)["level"] for line in router.log.splitlines())
        assert not re.search("sk-old|sk-new", router.log)


def grpc_client(router, key, trusted, shown):
    return Client(router.address, api_key=key, tls=Tls(trusted.ca, shown.cert, shown.key))


def http_client(router, trusted, shown):
    tls = ssl.create_default_context(cafile=trusted.ca)
    tls.load_cert_chain(shown.cert, shown.key)
    address = re.search(r"https://([^/]+)", router.log)[1]
    return http.client.HTTPSConnection(address, context=tls, timeout=30)


def status(connection, key):
    connection.request("GET", "/v1/models", headers={"Authorization": f"Bearer {key}"})
    with connection.getresponse() as response:
        response.read()
        return response.status


def hang_up(server, awaited):
    server.process.send_signal(signal.SIGHUP)
    wait_until(lambda: awaited in server.log)


@pytest.mark.parametrize(
    ("line", "accepted", "refused"),
    [
        ("sk-1234  # alice", ["sk-1234", "sk-1234  # alice"], ["alice", "# alice"]),
        ("sk-1234\t# Zoë", ["sk-1234"], ["Zoë"]),
        ("sk#1234", ["sk#1234"], ["sk"]),
        ("sk#1234 #bob", ["sk#1234", "sk#1234 #bob"], ["sk"]),
        ("  # sk-1234", [], ["sk-1234", "# sk-1234", ""]),
    ],
)
def test_a_key_may_have_a_comment_after_it_or_a_hash_in_it(tmp_path, line, accepted, refused):
    (tmp_path / "keys").write_text(f"other\n{line}\n")
    keys, _ = SecurityOptions(api_key_file=str(tmp_path / "keys")).keys()
    assert [key for key in accepted + refused if keys.accept(f"Bearer {key}")] == accepted


def test_sighup_replaces_keys_and_certificates_and_drops_no_call(guarded, demo, tmp_path):
    router, old = guarded.router, guarded.old
    kept_alive = http_client(router, old, old)
    assert status(kept_alive, "sk-old") == 200
    with grpc_client(router, "sk-old", old, old) as client:
        events = client.stream(SORT, max_tokens=512, ignore_eos=True, rule="fixed", steps=4)
        tokens = len(next(events).token_ids)
        with demo.shard.engine_frozen():
            new = issue(tmp_path, "live", "127.0.0.1")
            guarded.keys.write_text("sk-new\n")
            hang_up(router, "reloaded")
        assert tokens + sum(len(event.token_ids) for event in events) == 512
        with pytest.raises(DemaskError) as raised:
            client.model_info()
    assert raised.value.reason == "INVALID_API_KEY"
    assert (status(kept_alive, "sk-old"), status(kept_alive, "sk-new")) == (401, 200)
    assert router.metrics()["demask_router_requests_total unauthenticated"] == 2
    assert router.log.count('"reason": "INVALID_API_KEY"') == 2

    assert status(http_client(router, new, new), "sk-new") == 200
    with grpc_client(router, "sk-new", new, new) as client:
        assert client.generate(SORT).text == SORTED
    with pytest.raises(OSError):
        status(http_client(router, new, old), "sk-new")
    with grpc_client(router, "sk-new", new, old) as client, pytest.raises(DemaskError) as raised:
        client.model_info(timeout=10)
    assert raised.value.reason == "UNAVAILABLE"


def test_a_bad_file_at_reload_changes_nothing(guarded, tmp_path):
    router, old = guarded.router, guarded.old
    guarded.keys.write_text("")
    hang_up(router, "holds no key")
    (tmp_path / "live-cert.pem").write_text("half written")
    guarded.keys.write_text("sk-new\n")
    hang_up(router, "cannot use the certificate")
    assert status(http_client(router, old, old), "sk-old") == 200
    with grpc_client(router, "sk-old", old, old) as client:
        assert client.generate(SORT).text == SORTED


def test_changed_files_are_picked_up_without_a_signal(guarded, tmp_path):
    router = guarded.router
    new = issue(tmp_path, "live", "127.0.0.1")
    # Kubernetes updates a mounted Secret by swapping a link.
    (tmp_path / "newer").write_text("sk-new\n")
    (tmp_path / "link").symlink_to(tmp_path / "newer")
    (tmp_path / "link").replace(guarded.keys)

    def accepts_the_new_key():
        with suppress(OSError):
            return status(http_client(router, new, new), "sk-new") == 200

    wait_until(accepts_the_new_key)
    assert status(http_client(router, new, new), "sk-old") == 401

    guarded.keys.write_text("")
    wait_until(lambda: router.metrics()["demask_router_stale_credentials"])
    assert accepts_the_new_key()
    guarded.keys.write_text("sk-new\n")
    wait_until(lambda: not router.metrics()["demask_router_stale_credentials"])


@pytest.mark.slow
def test_a_router_and_its_shard_change_their_authority_under_a_stream(tmp_path):
    live = issue(tmp_path, "live", "127.0.0.1")
    serving = {"tls_cert": live.cert, "tls_key": live.key, "tls_client_ca": live.ca}
    access = {"shard_ca": live.ca, "shard_cert": live.cert, "shard_key": live.key}
    port = free_port()
    with Stack(router_flags=access, port=port, **serving) as stack:
        events = stack.client.stream(SORT, max_tokens=512, ignore_eos=True, rule="fixed", steps=4)
        tokens = len(next(events).token_ids)
        with stack.shard.engine_frozen():
            issue(tmp_path, "live", "127.0.0.1")
            wait_until(lambda: "reloaded" in stack.router.log and "reloaded" in stack.shard.log)
        assert tokens + sum(len(event.token_ids) for event in events) == 512
        assert stack.client.generate(SORT).text == SORTED

        stack.shard.stop()
        with Server("shard", port=port, **serving) as newer:  # It has never seen the old authority.
            assert newer.address
            assert stack.client.generate(SORT).text == SORTED


def test_sighup_does_not_end_a_loading_shard_that_has_no_keys():
    with Server("shard", metrics_port=0) as shard:
        wait_until(lambda: "metrics on" in shard.log)
        hang_up(shard, "reloaded")
        assert shard.address


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"api_key_file": "missing"}, "cannot read"),
        ({"max_requests": "many"}, "--max-requests"),
        ({"log_level": "loud"}, "--log-level"),
        ({"no_such_flag": 1}, "--no-such-flag"),
    ],
)
def test_a_failed_start_says_why_in_json(flags, cause):
    typo = {"DEMASK_MAX_REQUEST": "1"}
    result = run_demask(
        "router", environment=typo, shard="127.0.0.1:1", port=0, **flags, log_format="json"
    )
    messages = [json.loads(line)["message"] for line in result.stderr.splitlines()]
    assert result.returncode
    assert any(cause in message for message in messages)
    assert any("did you mean" in message for message in messages)


def test_whatever_reaches_standard_error_becomes_json():
    program = """
import logging, os, subprocess, threading, warnings
from demask_common.logs import LogOptions, configure_logging
configure_logging("router", LogOptions(log_format="json"), own_stderr=True)
warnings.warn("a warning")
logging.getLogger("library").error("a library")
os.write(2, b"E0102 15:04:05.000 native \\xff code\\n")
subprocess.run("echo a child >&2", shell=True)
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise KeyError("the end")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    entries = [json.loads(line) for line in result.stderr.splitlines()]
    assert len(entries) == 6
    for text in ("a warning", "a library", "native", "a child", "ZeroDivisionError", "the end"):
        assert any(text in str(entry) for entry in entries)
