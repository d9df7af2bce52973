"""Callers that are slow, silent or send nonsense, and what is counted and logged of them."""

import asyncio
import gzip
import http.client
import json
import re
import select
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import grpc
import pytest

from demask.errors import DemaskError, invalid, translating_errors
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask.v1.inference_pb2_grpc import InferenceStub
from demask.v1.shard_pb2_grpc import ShardStub
from demask_common.listener import Listener, ListenOptions, reporting_errors
from demask_common.metrics import Metrics
from tests.support.certificates import issue
from tests.support.servers import Server, Stack, free_port, user, wait_until

TIMEOUT = 1.5
SORT = user("Sort 5, 3, 9, 1")
HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\n"
HEALTH = b"GET /health HTTP/1.1\r\nHost: test\r\n\r\n"
GENERATE = {"router": "/demask.v1.Inference/GenerateStream", "shard": "/demask.v1.Shard/Generate"}
QUICK = {"ignore_eos": True, "rule": "fixed", "steps": 1}


@pytest.fixture(scope="module")
def stack():
    flags = {"caller_timeout": TIMEOUT, "metrics_port": 0, "log_format": "json"}
    with Stack(1, {"http_port": 0, **flags}, **flags) as stack:
        yield stack
        assert "traceback" not in (stack.router.log + stack.shard.log).lower()


def port_of(server, announcement):
    return int(re.search(rf"{announcement} on \S+?:(\d+)", server.log)[1])


def connect(port, receive_buffer=None):
    connection = socket.socket()
    connection.settimeout(30)
    if receive_buffer:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
    connection.connect(("127.0.0.1", port))
    return connection


def call(stack, method, path, body=None, headers=None, receive_buffer=None):
    connection = http.client.HTTPConnection("test")
    connection.sock = connect(port_of(stack.router, "OpenAI API"), receive_buffer)
    connection.request(method, path, body, headers or {})
    return connection.getresponse()


def stall(port, opening, trickle=b""):
    """Returns what the server sent before it hung up, which it must do, though not at once."""
    received = b""
    began = time.monotonic()
    with connect(port) as connection, suppress(ConnectionError):
        connection.sendall(opening)
        while time.monotonic() - began < 15:
            if not select.select([connection], [], [], 0.1)[0]:
                connection.sendall(trickle)
            elif data := connection.recv(65536):
                received += data
            else:
                break
    assert 0.9 * TIMEOUT < time.monotonic() - began < 15, opening
    return received


def stall_all(*cases):
    with ThreadPoolExecutor(len(cases)) as threads:
        return list(threads.map(lambda case: stall(*case), cases))


def narrow_channel(server):
    """gRPC's usual window would take in a whole answer that nobody reads."""
    options = [("grpc.http2.bdp_probe", 0), ("grpc.http2.lookahead_bytes", 1024)]
    return grpc.insecure_channel(server.address, options)


def long_request():
    decoding = pb.Decoding(rule="fixed", steps=1)
    return pb.GenerateRequest(
        text="Sort", max_tokens=1024, ignore_eos=True, logprobs=True, decoding=decoding
    )


def in_flight(stack):
    return stack.router.metrics()["demask_router_in_flight"]


def counted(server):
    samples = server.metrics().items()
    return sum(count for name, count in samples if re.match(r"demask_[a-z]+_requests_total ", name))


def reason_of(call):
    with pytest.raises(grpc.RpcError) as raised:
        list(call)
    return DemaskError.from_rpc(raised.value).reason


def test_a_connection_that_stalls_before_its_request_is_closed(stack):
    api, metrics = port_of(stack.router, "OpenAI API"), port_of(stack.shard, "metrics")
    grpc_ports = [int(server.address.split(":")[1]) for server in (stack.router, stack.shard)]
    stall_all(
        (api, b""),
        (api, HEAD),
        (api, HEAD + b"X: ", b"x"),
        (api, HEALTH),
        (api, HEALTH + HEAD + b"X: ", b"x"),
        (metrics, b""),
        (metrics, b"GET /metrics HTTP/1.1\r\nX: ", b"x"),
        *((port, b"PRI * HTTP/2.0\r\n") for port in grpc_ports),
    )


def test_half_a_tls_handshake_is_ended(tmp_path):
    ours = issue(tmp_path, "ours", "127.0.0.1")
    port = free_port()
    flags = {"tls_cert": ours.cert, "tls_key": ours.key, "caller_timeout": TIMEOUT}
    with Server("router", shard=f"127.0.0.1:{free_port()}", port=port, http_port=0, **flags) as it:
        wait_until(lambda: "OpenAI API" in it.log)
        half_a_hello = b"\x16\x03\x01\x02\x00\x01\x00\x01\xfc"
        api = port_of(it, "OpenAI API")
        stall_all((port, half_a_hello), (api, half_a_hello), (api, half_a_hello, b"\x03"))


def test_a_stalled_or_trickled_body_gets_408_and_gives_up_its_place(stack):
    api = port_of(stack.router, "OpenAI API")
    sized = HEAD + b"Content-Length: 1000\r\n\r\n{"
    chunked = HEAD + b"Transfer-Encoding: chunked\r\n\r\n"
    for reply in stall_all((api, sized), (api, sized, b" "), (api, chunked, b"1\r\n \r\n")):
        assert reply.startswith(b"HTTP/1.1 408")
        assert b'"code": "caller_too_slow"' in reply
    assert in_flight(stack) == 0


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_http_reply_is_aborted_but_a_slowly_read_one_is_not(stack, stream):
    body = {"messages": SORT, "max_tokens": 512, "n": 2, "logprobs": True, "stream": stream}
    arguments = "POST", "/v1/chat/completions", json.dumps(body | QUICK)
    aborted = stack.router.log.count("did not read")
    with (
        closing(call(stack, *arguments, receive_buffer=2048)) as unread,
        closing(call(stack, *arguments, receive_buffer=2048)) as slow,
    ):
        received = b""
        while len(received) < 25_000:
            received += slow.read(1000)
            time.sleep(0.1)
        assert (received + slow.read()).endswith(b"[DONE]\n\n" if stream else b"}")
        wait_until(lambda: stack.router.log.count("did not read") == aborted + 1)
        with pytest.raises((ConnectionError, http.client.IncompleteRead)):
            unread.read()
    assert in_flight(stack) == 0


def test_a_caller_may_wait_quietly_for_longer_than_the_timeout(stack):
    body = json.dumps({"messages": SORT})
    with ThreadPoolExecutor() as threads:
        with stack.shard.engine_frozen():
            over_http = threads.submit(call, stack, "POST", "/v1/chat/completions", body)
            over_grpc = threads.submit(lambda: list(stack.client.stream(SORT)))
            time.sleep(2 * TIMEOUT)
        assert json.load(over_http.result())["choices"][0]["message"]["content"] == "1, 3, 5, 9"
        assert "".join(event.text for event in over_grpc.result()) == "1, 3, 5, 9"


def test_a_grpc_call_whose_request_never_comes_is_ended(stack):
    done = threading.Event()
    with narrow_channel(stack.router) as router, narrow_channel(stack.shard) as shard:
        calls = [
            channel.stream_stream(GENERATE[role])(iter(done.wait, True), timeout=30)
            for role, channel in (("router", router), ("shard", shard))
        ]
        try:
            assert [reason_of(call) for call in calls] == ["CALLER_TOO_SLOW"] * 2
        finally:
            done.set()


def test_an_unread_grpc_stream_is_ended_but_a_slowly_read_one_is_not(stack):
    with narrow_channel(stack.router) as first, narrow_channel(stack.router) as second:
        unread = InferenceStub(first).GenerateStream(long_request(), timeout=60)
        tokens = 0
        for event in InferenceStub(second).GenerateStream(long_request(), timeout=60):
            tokens += len(event.commit.token_ids)
            time.sleep(0.15)
        assert tokens == 1024
        wait_until(lambda: in_flight(stack) == 0)
        assert reason_of(unread) == "CALLER_TOO_SLOW"


def test_a_shard_ends_an_unread_stream_unless_it_is_a_routers(stack):
    with narrow_channel(stack.shard) as channel:
        stub = ShardStub(channel)
        request = shard_pb2.ShardGenerateRequest(
            prompt_ids=[5], max_tokens=1024, logprobs=True, decoding=long_request().decoding
        )
        files = stub.FetchTokenizer(shard_pb2.FetchTokenizerRequest(), timeout=60)
        direct = stub.Generate(request, timeout=60)
        request.fingerprint = stub.Describe(shard_pb2.DescribeRequest()).fingerprint
        relayed = stub.Generate(request, timeout=60)
        wait_until(lambda: stack.shard.log.count("did not read") == 2)
        time.sleep(TIMEOUT)
        assert reason_of(direct) == reason_of(files) == "CALLER_TOO_SLOW"
        assert sum(len(progress.token_ids) for progress in relayed) == 1024


@pytest.mark.parametrize("role", GENERATE)
@pytest.mark.parametrize("messages", [[b"\xff\xff\xff"], [b"\x0a\x02\xc3\x28"], []])
def test_bytes_that_are_no_request_are_invalid(stack, role, messages):
    with narrow_channel(getattr(stack, role)) as channel:
        assert reason_of(channel.stream_stream(GENERATE[role])(iter(messages))) == "INVALID_VALUE"


@pytest.mark.parametrize("text", ["\0\r\n%zz\ud800", "😀" * 50_000], ids=["odd", "long"])
def test_any_text_in_a_status_leaves_its_reason_readable(text):
    """No service quotes this much today, so the test brings its own."""

    async def fail(request, context):
        async with reporting_errors(context):
            raise invalid(f"role {text} is unknown", text)

    async def ask():
        listener = Listener(ListenOptions(port=0), "test", Metrics("test"))
        methods = {"Fail": grpc.unary_unary_rpc_method_handler(fail, bytes)}
        listener.server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("test", methods)]
        )
        await listener.start()
        try:
            async with grpc.aio.insecure_channel(listener.address) as channel:
                with translating_errors():
                    await channel.unary_unary("/test/Fail")(b"x")
        finally:
            await listener.close()

    with pytest.raises(DemaskError, match=r"is unknown$") as raised:
        asyncio.run(ask())
    assert (raised.value.reason, raised.value.field[0]) == ("INVALID_VALUE", text[0])


@pytest.mark.parametrize(
    ("method", "path", "body", "headers", "status", "reason"),
    [
        ("POST", "/v1/completions", b"{secret", {}, 400, "INVALID_VALUE"),
        ("POST", "/v1/completions", None, {"Content-Length": "9999999"}, 413, "REQUEST_TOO_LARGE"),
        ("POST", "/v1/completions", "bomb", {"Content-Encoding": "gzip"}, 413, "REQUEST_TOO_LARGE"),
        ("POST", "/v1/completions", b"secret", {"Content-Encoding": "gzip"}, 400, "INVALID_VALUE"),
        ("POST", "/v1/completions", b"{}", {"Expect": "secret"}, 400, "INVALID_VALUE"),
        ("GET", "/v1/models", None, {"X": "secret" * 2000}, 400, "INVALID_VALUE"),
        ("GET", "/v1/models/other", None, {}, 404, "MODEL_NOT_FOUND"),
        ("GET", "/v1/completions", None, {}, 405, "UNKNOWN_URL"),
        ("GET", "/%0A%ff" + "x" * 500 + "secret?secret", None, {}, 404, "UNKNOWN_URL"),
    ],
    ids=range(9),
)
def test_a_refusal_is_counted_and_logged_once(stack, method, path, body, headers, status, reason):
    if body == "bomb":
        body = gzip.compress(b" " * (40 << 20), compresslevel=1)
    before = counted(stack.router)
    with closing(call(stack, method, path, body, headers)) as response:
        assert (response.status, json.load(response)["error"]["code"]) == (status, reason.lower())
    request_id = response.headers["x-request-id"]
    [line] = [line for line in stack.router.log.splitlines() if request_id in line]
    assert json.loads(line)["reason"] == reason
    assert "secret" not in line
    assert counted(stack.router) == before + 1


def test_a_refusal_by_the_router_itself_is_counted_once_and_health_never(stack):
    before = counted(stack.router)
    assert call(stack, "GET", "/health").headers["x-request-id"]
    body = json.dumps({"messages": SORT, "temperature": -1})
    assert call(stack, "POST", "/v1/chat/completions", body).status == 400
    assert counted(stack.router) == before + 1
    entry = json.loads(stack.router.log.splitlines()[-1])
    assert entry["reason"] == "INVALID_VALUE"
    assert entry["field"].endswith("temperature")


@pytest.mark.parametrize(("path", "hint"), [("/models", "lacks /v1"), ("/v1/v1/models", "twice")])
def test_an_unknown_route_gets_the_routes_and_a_hint(stack, path, hint):
    message = json.load(call(stack, "GET", path))["error"]["message"]
    assert hint in message
    assert "POST /v1/chat/completions" in message
