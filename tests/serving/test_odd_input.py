"""Whatever a caller sends, it gets an answer or a refusal, and no server logs a traceback."""

import http.client
import json
import resource
from contextlib import closing, suppress

import grpc
import psutil
import pytest
from google.protobuf.descriptor import FieldDescriptor as Field
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from demask import Client, Options
from demask.channels import MAX_MESSAGE_BYTES
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from tests.support.servers import Server, is_serving, run_demask, user

Code = grpc.StatusCode
REFUSALS = (Code.INVALID_ARGUMENT, Code.NOT_FOUND, Code.FAILED_PRECONDITION)
MANY = settings(max_examples=150, suppress_health_check=list(HealthCheck))

WORDS = ["", "user", "assistant", "tool", "fixed", "joint", "soft", "dual", "demask-demo", "text"]
WORDS += ["<|mask|>", "<|role_end|>", "{{ 7 }}", "\x00", "\r\nX: y", "é" * 300, "%zz"]
TEXT = st.sampled_from(WORDS) | st.text(max_size=8)
INTEGERS = st.integers(-1, 9) | st.sampled_from([1023, 1024, 2048, 2**31 - 1, -(2**31)])
JSON_TEXT = TEXT | st.just("\ud800")
JSON_LEAVES = JSON_TEXT | INTEGERS | st.integers() | st.floats() | st.booleans() | st.none()
JSON = st.recursive(
    JSON_LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            JSON_TEXT | st.sampled_from(["role", "content", "type"]), inner, max_size=3
        )
    ),
    max_leaves=5,
)
MESSAGES = st.lists(
    st.fixed_dictionaries({"role": TEXT | JSON, "content": TEXT | JSON}), max_size=2
)
KEYS = [*Options.__annotations__, "prompt", "messages", "token_ids", "id", "timeout", "n", "stream"]
KEYS += ["stream_options", "top_logprobs", "max_completion_tokens", "response_format", "tools"]
# A valid request with a few odd fields gets further into the server than one that is all noise.
CHANGES = st.dictionaries(st.sampled_from(KEYS) | JSON_TEXT, JSON | MESSAGES, max_size=2)
SCALARS = {
    Field.TYPE_STRING: TEXT,
    Field.TYPE_BOOL: st.booleans(),
    Field.TYPE_DOUBLE: st.floats() | st.floats(0, 1),
    Field.TYPE_FLOAT: st.floats(width=32),
    Field.TYPE_INT32: INTEGERS,
    Field.TYPE_INT64: INTEGERS | st.just(2**63 - 1),
    Field.TYPE_UINT64: st.integers(0, 2**64 - 1),
    Field.TYPE_BYTES: st.binary(max_size=8),
    Field.TYPE_ENUM: st.integers(0, 9),
}


def field_values(descriptor):
    """Values for up to three fields of a message, so that a new field is tried without an edit."""

    def values(field):
        if field.message_type and field.message_type.GetOptions().map_entry:
            return st.dictionaries(*map(values, field.message_type.fields), max_size=2)
        one = field_values(field.message_type) if field.message_type else SCALARS[field.type]
        return st.lists(one, max_size=3) if field.is_repeated else one

    pairs = [st.tuples(st.just(field.name), values(field)) for field in descriptor.fields]
    return st.lists(st.one_of(pairs), max_size=3).map(dict)


@pytest.fixture(scope="module")
def servers():
    """The short context keeps whatever is valid cheap to answer."""
    with (
        Server("shard", context_length=64) as shard,
        Server("router", shard=shard.address, http_port=0) as router,
        Client(router.address) as client,
    ):
        yield router, shard
        assert client.generate(user("Sort 5, 3, 9, 1")).text == "1, 3, 5, 9"
        assert "Traceback" not in router.log + shard.log


def post(router, path, body):
    """Returns the status and the reply. A server may refuse an upload before it has ended."""
    with closing(http.client.HTTPConnection(router.http_url.split("/")[2])) as connection:
        with suppress(BrokenPipeError, ConnectionResetError):
            connection.request("POST", path, body)
        response = connection.getresponse()
        return response.status, response.read()


def call(server, method, request):
    """Sends bytes, and returns the status. A stream's form suits unary methods too."""
    with grpc.insecure_channel(server.address) as channel:
        try:
            list(channel.unary_stream(f"/demask.v1.{method}")(request, timeout=120))
        except grpc.RpcError as error:
            return error.code()
    return Code.OK


@MANY
@given(chat=st.booleans(), changes=CHANGES)
def test_no_http_body_gets_a_server_error(servers, chat, changes):
    path, prompt = (
        ("chat/completions", {"messages": user("Hi")})
        if chat
        else ("completions", {"prompt": "Hi"})
    )
    body = json.dumps(prompt | {"max_tokens": 2} | changes)
    status, reply = post(servers[0], f"/v1/{path}", body)
    assert status in (200, 400, 404), reply
    if status != 200:
        assert json.loads(reply)["error"]["code"]


GRPC_CALLS = {
    "Inference/Generate": pb.GenerateRequest(text="Hi", max_tokens=2),
    "Inference/GenerateStream": pb.GenerateRequest(text="Hi", max_tokens=2),
    "Inference/Tokenize": pb.TokenizeRequest(text="Hi"),
    "Inference/Detokenize": pb.DetokenizeRequest(),
    "Inference/GetModelInfo": pb.GetModelInfoRequest(),
    "Shard/Generate": shard_pb2.ShardGenerateRequest(
        prompt_ids=[5], max_tokens=2, decoding=pb.Decoding(rule="threshold")
    ),
}
GRPC_CHANGES = {method: field_values(valid.DESCRIPTOR) for method, valid in GRPC_CALLS.items()}


@settings(MANY, max_examples=300)
@given(method=st.sampled_from(list(GRPC_CALLS)), data=st.data())
def test_no_grpc_request_gets_a_server_error(servers, method, data):
    valid = GRPC_CALLS[method]
    changes = type(valid)(**data.draw(GRPC_CHANGES[method]))
    junk = data.draw(st.just(b"") | st.just(b"") | st.binary(max_size=6))
    # Messages that are joined end to end are read as one, in which the later fields win.
    request = valid.SerializeToString() + changes.SerializeToString() + junk
    server = servers[method.startswith("Shard")]
    assert call(server, method, request) in (Code.OK, *REFUSALS)


@settings(MANY, max_examples=4)
@given(lines=st.lists(CHANGES | JSON, min_size=60, max_size=60))
def test_every_batch_line_gets_a_record_that_blames_no_server(servers, lines):
    valid = {"prompt": "Hi", "max_tokens": 2}
    text = "\n".join(json.dumps(valid | each if isinstance(each, dict) else each) for each in lines)
    flags = {"input": "-", "input_format": "jsonl", "address": servers[0].address}
    result = run_demask("generate", stdin=text.encode(), **flags)
    records = [json.loads(line) for line in result.stdout.splitlines()]
    assert [record["line"] for record in records] == list(range(1, len(lines) + 1))
    codes = {record["error"]["code"] for record in records if "error" in record}
    assert codes <= {"INVALID_ARGUMENT", "NOT_FOUND", "DEADLINE_EXCEEDED"}
    assert b"Traceback" not in result.stderr


CONTEXT = 2048
TEN_TIMES_THE_LIMIT = {
    "ids": {"prompt": [5] * 10 * CONTEXT},
    "characters": {"prompt": "7" * 10 * 32 * CONTEXT},
    "messages": {"messages": user("7") * 10 * CONTEXT},
    "max_tokens": {"max_tokens": 10 * CONTEXT},
    "stops": {"stop": ["a"] * 160},
    "stop length": {"stop": ["a" * 2560]},
    "stop ids": {"stop_token_ids": [5] * 2560},
    "salt": {"cache_salt": "a" * 2560},
    "block_length": {"block_length": 10_240},
    "steps": {"rule": "fixed", "steps": 10_240},
    "n": {"n": 1280},
    "prompts": {"prompt": ["a"] * 1280},
    "size": {"prompt": "7" * 10 * MAX_MESSAGE_BYTES},
}


def as_grpc(fields):
    fields = dict(fields)
    prompt = fields.pop("prompt", "Hi")
    decoding = {
        name: fields.pop(name) for name in ("block_length", "rule", "steps") if name in fields
    }
    if "messages" in fields:
        fields["chat"] = {"messages": fields.pop("messages")}
    else:
        fields |= {"text": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    return pb.GenerateRequest(decoding=decoding, **fields).SerializeToString()


def test_ten_times_each_limit_is_refused_cheaply_under_a_cap_on_memory(demo):
    with Server("router", shard=demo.shard.address, http_port=0) as router:
        assert post(router, "/v1/completions", json.dumps({"prompt": "7" * 900, "max_tokens": 1}))
        process = psutil.Process(router.process.pid)
        cap = process.memory_info().data + (256 << 20)
        process.rlimit(resource.RLIMIT_DATA, (cap, cap))

        for name, fields in TEN_TIMES_THE_LIMIT.items():
            # These are the router's own CPU seconds, which a busy machine does not stretch.
            before = sum(process.cpu_times()[:2])
            if "messages" in fields:
                status, _ = post(router, "/v1/chat/completions", json.dumps(fields))
            else:
                status, _ = post(router, "/v1/completions", json.dumps({"prompt": "Hi"} | fields))
            assert status == (413 if name == "size" else 400), name
            if name not in ("n", "prompts"):
                expected = Code.RESOURCE_EXHAUSTED if name == "size" else Code.INVALID_ARGUMENT
                assert call(router, "Inference/Generate", as_grpc(fields)) == expected, name
            assert sum(process.cpu_times()[:2]) - before < 1, name
            assert is_serving(router.address), name
        assert post(router, "/v1/completions", "[" * 1_000_000)[0] == 400
        assert "Traceback" not in router.log
