"""An error's reason and field reach the caller, and oversized input is refused cheaply."""

import pickle

import grpc
import openai
import psutil
import pytest
from google.rpc import error_details_pb2, status_pb2

from demask import AsyncClient, Client, DemaskError
from demask.v1 import inference_pb2 as pb
from demask.v1.inference_pb2_grpc import InferenceStub
from tests.support.servers import Server, run_demask, user

MODEL = "demask-demo"


@pytest.fixture(scope="module")
def router(demo):
    with Server("router", shard=demo.shard.address, http_port=0) as router:
        yield router


@pytest.fixture(scope="module")
def api(router):
    with openai.OpenAI(base_url=router.http_url, api_key="unused", max_retries=0) as client:
        yield client


@pytest.mark.parametrize(
    ("prompt", "options", "reason", "field"),
    [
        ("x", {"threshold": 2}, "INVALID_VALUE", "threshold"),
        ("x", {"steps": 4}, "UNSUPPORTED_PARAMETER", "steps"),
        ("x", {"made_up": 4}, "UNKNOWN_PARAMETER", "made_up"),
        ("x", {"max_tokens": 0}, "INVALID_VALUE", "max_tokens"),
        ("x", {"max_tokens": 2048}, "CONTEXT_LENGTH_EXCEEDED", "max_tokens"),
        ("x", {"model": "other"}, "MODEL_NOT_FOUND", "model"),
        ([5] * 2048, {}, "CONTEXT_LENGTH_EXCEEDED", "prompt"),
        (user("x") * 2049, {}, "CONTEXT_LENGTH_EXCEEDED", "prompt"),
        ([*user("x"), {"role": "wizard"}], {}, "INVALID_VALUE", "messages[1].role"),
        ([{"role": "user", "content": 5}], {}, "INVALID_VALUE", "messages[0].content"),
        pytest.param("x" * (5 << 20), {}, "REQUEST_TOO_LARGE", None, id="oversized"),
    ],
)
def test_an_error_has_a_reason_and_a_field(demo, prompt, options, reason, field):
    for call in (demo.client.generate, lambda *args, **kw: list(demo.client.stream(*args, **kw))):
        with pytest.raises(DemaskError) as raised:
            call(prompt, **options)
        # An error that crosses a process pool keeps them.
        error = pickle.loads(pickle.dumps(raised.value))
        assert (error.reason, error.field) == (reason, field)


def test_any_language_can_read_the_details(demo):
    with grpc.insecure_channel(demo.address) as channel, pytest.raises(grpc.RpcError) as raised:
        InferenceStub(channel).Generate(pb.GenerateRequest(text="x", max_tokens=5000))
    trailer = dict(raised.value.trailing_metadata())["grpc-status-details-bin"]
    status = status_pb2.Status.FromString(trailer)
    assert (status.code, status.message) == (3, raised.value.details())
    info, bad_request = error_details_pb2.ErrorInfo(), error_details_pb2.BadRequest()
    assert status.details[0].Unpack(info)
    assert status.details[1].Unpack(bad_request)
    assert (info.reason, info.domain) == ("CONTEXT_LENGTH_EXCEEDED", "demask")
    assert bad_request.field_violations[0].field == "max_tokens"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param"),
    [
        ({"messages": user("7 " * 3000)}, "messages"),
        ({"messages": user("7" * 100_000)}, "messages"),
        ({"messages": user("7") * 3000}, "messages"),
        ({"messages": user("7"), "max_tokens": 2048}, "max_tokens"),
        ({"messages": user("7"), "max_completion_tokens": 2048}, "max_completion_tokens"),
    ],
)
def test_a_context_overflow_has_openais_code_and_wording(api, body, param, stream):
    with pytest.raises(openai.BadRequestError) as raised:
        api.chat.completions.create(model=MODEL, stream=stream, **body)
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", param)
    assert "This model's maximum context length is 2048 tokens" in raised.value.message
    # LangChain looks here, where newer clients put the message alone.
    assert "context_length_exceeded" in str(raised.value)


@pytest.mark.parametrize(
    "messages", [user("7 ") * 24_000, user("7 " * 32_000), user("7 " * 375_000)], ids=len
)
def test_an_oversized_prompt_costs_no_more_for_many_choices(api, router, messages):
    def cpu_seconds(n):
        process = psutil.Process(router.process.pid)
        before = sum(process.cpu_times()[:2])
        with pytest.raises(openai.BadRequestError) as raised:
            api.post("/chat/completions", cast_to=object, body={"messages": messages, "n": n})
        assert raised.value.code == "context_length_exceeded"
        return sum(process.cpu_times()[:2]) - before

    # These are the router's own CPU seconds, which a busy machine does not stretch.
    assert cpu_seconds(128) < 4 * cpu_seconds(1) + 0.3


@pytest.mark.parametrize("kind", [Client, AsyncClient])
def test_an_address_with_a_scheme_is_refused_with_the_right_form(kind):
    with pytest.raises(DemaskError, match="without a scheme, such as 'localhost:8000'") as raised:
        kind("http://localhost:8000/v1")
    assert raised.value.field == "address"


def test_a_client_that_is_pointed_at_a_shard_is_told_so(demo):
    with Client(demo.shard.address) as client, pytest.raises(DemaskError, match="not a shard"):
        client.generate("Hi")


def test_a_command_that_is_pointed_at_the_http_port_is_told_so(router):
    http_address = router.http_url.split("/")[2]
    for address in (http_address, router.http_url):
        result = run_demask("generate", "Hi", address=address)
        assert result.returncode == 1
        assert b"--http-port" in result.stderr
        assert b"Traceback" not in result.stderr
