"""TLS, API keys and the limit on messages."""

import asyncio
import re
import ssl
from types import SimpleNamespace

import openai
import pytest

from demask import AsyncClient, Client, DemaskError, Tls
from demask_common.errors import StartupError
from demask_common.security import SecurityOptions
from tests.support.certificates import issue
from tests.support.servers import Server, is_serving, run_demask, user, wait_until

SORT, SORTED = user("Sort 5, 3, 9, 1"), "1, 3, 5, 9"
KEYS = ("key-from-file", "key-from-environment", "key-for-shards")


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """Mutual TLS and API keys on both hops."""
    folder = tmp_path_factory.mktemp("secrets")
    ours, theirs = (issue(folder, name, "127.0.0.1") for name in ("ours", "theirs"))
    (folder / "keys").write_text(f"# callers\n{KEYS[0]}\n", encoding="utf-16", newline="\r\n")
    listen = {
        "tls_cert": ours.cert,
        "tls_key": ours.key,
        "tls_client_ca": ours.ca,
        "log_level": "debug",
    }
    access = {
        "shard_ca": ours.ca,
        "shard_cert": ours.cert,
        "shard_key": ours.key,
        "shard_api_key": KEYS[2],
    }
    with (
        Server("shard", api_key=KEYS[2], **listen) as shard,
        Server(
            "router", {"DEMASK_API_KEY": f"other, {KEYS[1]}"},
            shard=shard.address, api_key_file=folder / "keys", health_port=0, http_port=0,
            **listen, **access,
        ) as router,
    ):  # fmt: skip
        tls = Tls(ours.ca, ours.cert, ours.key)
        yield SimpleNamespace(
            shard=shard, router=router, tls=tls, ours=ours, theirs=theirs, access=access
        )
        assert not any(key in shard.log + router.log for key in (*KEYS, "wrong-key"))


@pytest.mark.parametrize("key", KEYS[:2])
def test_a_caller_with_a_key_and_a_certificate_is_served(guarded, key):
    async def stream():
        async with AsyncClient(guarded.router.address, api_key=key, tls=guarded.tls) as client:
            return "".join([event.text async for event in client.stream(SORT)])

    with Client(guarded.router.address, api_key=key, tls=guarded.tls) as client:
        assert client.generate(SORT).text == asyncio.run(stream()) == SORTED


@pytest.mark.parametrize("key", [None, "wrong-key", KEYS[0][:-1], KEYS[2], "# callers"])
def test_a_wrong_key_is_refused_on_every_call(guarded, key):
    with Client(guarded.router.address, api_key=key, tls=guarded.tls) as client:
        for call in (
            lambda: client.generate(SORT),
            lambda: list(client.stream(SORT)),
            client.model_info,
        ):
            with pytest.raises(DemaskError, match="UNAUTHENTICATED"):
                call()


def test_a_wrong_certificate_is_refused_by_either_side(guarded):
    ours, theirs = guarded.ours, guarded.theirs
    wrong_name = Tls(ours.ca, ours.cert, ours.key, server_name="other.test")
    for tls in (
        None,
        Tls(ours.ca),
        Tls(ours.ca, theirs.cert, theirs.key),
        Tls(theirs.ca, ours.cert, ours.key),
        wrong_name,
    ):
        with (
            Client(guarded.router.address, api_key=KEYS[0], tls=tls) as client,
            pytest.raises(DemaskError, match="UNAVAIL"),
        ):
            client.model_info(timeout=10)


@pytest.mark.parametrize("wrong", ["certificate", "key"])
def test_a_shard_refuses_a_router_with_wrong_credentials(guarded, wrong):
    theirs = {"shard_cert": guarded.theirs.cert, "shard_key": guarded.theirs.key}
    change = theirs if wrong == "certificate" else {"shard_api_key": "wrong-key"}
    with Server("router", shard=guarded.shard.address, **guarded.access | change) as router:
        wait_until(lambda: ("API key" if wrong == "key" else "is not ready") in router.log)
        assert "is ready" not in router.log


def test_probes_need_neither_key_nor_tls_and_their_port_serves_nothing_else(guarded):
    address = (
        guarded.router.address and re.search(r"plain health checks on (\S+)", guarded.router.log)[1]
    )
    assert is_serving(address)
    with Client(guarded.router.address, api_key=KEYS[0], tls=guarded.tls) as client:
        assert client.model_info()
    for key in (None, KEYS[0]):
        with (
            Client(address, api_key=key) as client,
            pytest.raises(DemaskError, match="UNIMPLEMENTED"),
        ):
            client.model_info()


def test_http_has_the_same_keys_and_certificates(guarded):
    def models(key, certificate=guarded.ours):
        tls = ssl.create_default_context(cafile=guarded.ours.ca)
        tls.load_cert_chain(certificate.cert, certificate.key)
        transport = openai.DefaultHttpxClient(verify=tls)
        with openai.OpenAI(
            base_url=guarded.router.http_url, api_key=key, http_client=transport, max_retries=0
        ) as client:
            return [model.id for model in client.models.list()]

    assert models(KEYS[0]) == models(KEYS[1]) == ["demask-demo"]
    with pytest.raises(openai.AuthenticationError) as raised:
        models("wrong-key")
    assert raised.value.code == "invalid_api_key"
    with pytest.raises(openai.APIConnectionError):
        models(KEYS[0], guarded.theirs)


def test_the_command_brings_credentials(guarded):
    flags = {
        "tls_ca": guarded.ours.ca,
        "client_cert": guarded.ours.cert,
        "client_key": guarded.ours.key,
    }
    result = run_demask(
        "generate",
        "Sort 5, 3, 9, 1",
        environment={"DEMASK_API_KEY": KEYS[0]},
        address=guarded.router.address,
        **flags,
    )
    assert result.stdout.decode().strip() == SORTED


def test_serve_keeps_health_open_and_guards_its_own_shards():
    with Server("serve", api_key="k") as server, Client(server.address, api_key="k") as client:
        assert is_serving(server.address)
        with (
            Client(client.generate(SORT).shard) as bypass,
            pytest.raises(DemaskError, match="UNAUTHENTICATED"),
        ):
            bypass.model_info()


def test_an_oversized_message_is_refused(demo):
    with pytest.raises(DemaskError, match=r"RESOURCE_EXHAUSTED.*4194304"):
        demo.client.generate("x" * (5 << 20))
    assert demo.client.generate(SORT).text == SORTED


def test_credentials_that_cannot_work_end_start_up(guarded, tmp_path):
    (tmp_path / "empty").write_text("\n# none\n")
    with pytest.raises(StartupError, match="holds no key"):
        SecurityOptions(api_key_file=str(tmp_path / "empty")).keys()
    with pytest.raises(StartupError, match="both --tls-cert and --tls-key"):
        SecurityOptions(tls_client_ca=guarded.ours.ca).tls_context()
    with pytest.raises(StartupError, match="cannot use the certificate"):
        SecurityOptions(tls_cert=guarded.ours.cert, tls_key=guarded.theirs.key).tls_context()
    assert (
        b"DEMASK_API_KEY is set but empty"
        in run_demask("serve", port=0, environment={"DEMASK_API_KEY": ""}).stderr
    )


def test_an_api_key_cannot_be_an_admin_key():
    with pytest.raises(StartupError, match="must not also be an API key"):
        SecurityOptions(api_key="a,b", admin_key="b").keys()
