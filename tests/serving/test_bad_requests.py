import math
import re
from copy import copy

import grpc
import pytest

from demask import DemaskError, Reason
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2, shard_pb2_grpc
from demask.v1.inference_pb2_grpc import InferenceStub
from tests.support.servers import user

INVALID = grpc.StatusCode.INVALID_ARGUMENT
BAD_REQUESTS = [
    ("", {}, "prompt is empty.*at least 1"),
    ([], {}, "prompt is empty.*at least 1"),
    (user(""), {}, "prompt is empty.*at least 1"),
    (None, {}, "prompt must be text"),
    (["a", "b"], {}, "prompt is a list of prompts"),
    ([user("a"), user("b")], {}, "prompt is a list of prompts"),
    ([[5, 6], [7]], {}, "prompt is a list of prompts"),
    ([5] * 2048, {}, "prompt is too long.*2048"),
    ("x" * 100_000, {}, "prompt is too long.*2048"),
    ([5] * 2000, {"max_tokens": 49}, "max_tokens must be from 1 to 48"),
    (
        [5] * 2000,
        {"max_tokens": 48, "block_length": 5},
        "max_tokens must be from 1 to 45.*block_length 5",
    ),
    ([5, 1024], {}, "token_ids holds 1024.*0 to 1023"),
    ([-1], {}, "token_ids holds -1.*0 to 1023"),
    ([5, 1], {}, "mask id 1 at index 1"),
    ([2**40], {}, "ids cannot be"),
    ("\ud800", {}, "text cannot be"),
    ([{"role": "wizard", "content": "x"}], {}, r"messages\[0\].role must be one of system, user"),
    ([{"role": "user", "content": "x", "audio": "n"}], {}, "audio"),
    ("x", {"max_tokens": 0}, "max_tokens must be from 1 to 2047"),
    ("x", {"max_tokens": "many"}, "max_tokens cannot be 'many'"),
    ("x", {"temperature": math.nan}, "temperature must be from 0 to 100, not nan"),
    ("x", {"temperature": math.inf}, "temperature must be from 0 to 100"),
    ("x", {"temperature": -0.1}, "temperature must be from 0 to 100"),
    ("x", {"threshold": math.nan}, "threshold must be from 0 to 1"),
    ("x", {"threshold": 1.5}, "threshold must be from 0 to 1"),
    ("x", {"block_length": 0}, "block_length must be from 1 to 1024"),
    ("x", {"rule": "treshold"}, "rule must be one of threshold.*not 'treshold'"),
    ("x", {"rule": "fixed", "steps": 0}, "steps must be from 1 to 1024"),
    ("x", {"steps": 4}, "steps does not apply to rule 'threshold', only to: fixed"),
    ("x", {"rule": "fixed", "threshold": 0.5}, "threshold does not apply to rule 'fixed'"),
    ("x", {"stop": [""]}, r"stop\[0\] must have from 1 to 256"),
    ("x", {"stop": ["a"] * 17}, "stop has 17 strings; the limit is 16"),
    ("x", {"stop_token_ids": [1024]}, "stop_token_ids holds 1024"),
    ("x", {"stop_token_ids": [1]}, "stop_token_ids holds the mask id"),
    ("x", {"timeout": math.nan}, "timeout must be a number"),
    ("x", {"rule": "joint", "penalty_lambda": math.inf}, "penalty_lambda must be from 0 to 100"),
    (
        "x",
        {"rule": "soft", "low_threshold": 0.5},
        "low_threshold does not apply to rule 'soft', only to: hierarchy",
    ),
    ("x", {"cache": "duel"}, "cache must be one of 'prefix', 'dual'"),
    ("x", {"cont_weight": 0.3}, "cont_weight does not apply.*block_diffusion loop"),
    ("x", {"drafts": True}, "drafts needs a stream"),
    ("x", {"length_penalty": 1}, "length_penalty is not a supported setting"),
    ("x", {"json_schema": "{"}, "json_schema.*JSON"),
]


def test_each_bad_request_is_told_why_and_disturbs_no_other(demo):
    good = (user("Sort 5, 3, 9, 1"), {})
    results = demo.generate_all(
        [request for prompt, options, _ in BAD_REQUESTS for request in (good, (prompt, options))]
    )
    assert {reply.text for reply in results[::2]} == {"1, 3, 5, 9"}
    for error, (_, _, message) in zip(results[1::2], BAD_REQUESTS, strict=True):
        assert isinstance(error, DemaskError), message
        assert error.code == INVALID
        assert re.search(message, error.message), error.message
        assert error.reason in list(Reason)
        assert error.field, error.message


def test_the_whole_context_can_be_used(demo):
    reply = demo.client.generate([5] * 2040, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (8, "length")


@pytest.mark.parametrize(
    ("prompt", "options"), [("text", {}), (user("chat"), {}), ([5], {"stop": "."})]
)
def test_text_needs_a_tokenizer(reference, prompt, options):
    with pytest.raises(DemaskError, match=r"INVALID_ARGUMENT.*needs a tokenizer"):
        reference.client.generate(prompt, **options)


def message_paths(message, prefix=()):
    """The path of the message itself, and of each message inside it."""
    yield prefix
    for field, value in message.ListFields():
        if field.message_type:
            inner = value[0] if field.is_repeated else value
            yield from message_paths(inner, (*prefix, field.name))


def test_a_field_from_a_newer_release_is_refused_wherever_it_lies(demo):
    chat = pb.Chat(messages=[pb.Message(role="user", content="x")])
    decoding = pb.Decoding(rule="threshold")
    with (
        grpc.insecure_channel(demo.address) as to_router,
        grpc.insecure_channel(demo.shard.address) as to_shard,
    ):
        router, shard = InferenceStub(to_router), shard_pb2_grpc.ShardStub(to_shard)
        calls = [
            (router.Generate, pb.GenerateRequest(chat=chat, decoding=decoding)),
            (router.Generate, pb.GenerateRequest(token_ids=pb.TokenIds(ids=[5]))),
            (router.Tokenize, pb.TokenizeRequest(chat=chat)),
            (router.Detokenize, pb.DetokenizeRequest(token_ids=[5])),
            (router.GetModelInfo, pb.GetModelInfoRequest()),
            (
                lambda request: list(shard.Generate(request)),
                shard_pb2.ShardGenerateRequest(prompt_ids=[5], max_tokens=1, decoding=decoding),
            ),
        ]
        for method, original in calls:
            for path in message_paths(original):
                request = part = copy(original)
                for name in path:
                    part = getattr(part, name)
                    part = part[0] if name == "messages" else part
                part.MergeFromString(b"\x98\x06\x01")  # field 99
                with pytest.raises(grpc.RpcError, match=f"field 99 of {part.DESCRIPTOR.name}") as e:
                    method(request)
                assert DemaskError.from_rpc(e.value).reason == "UNKNOWN_PARAMETER"


def test_a_shard_does_not_trust_its_caller(demo):
    request = shard_pb2.ShardGenerateRequest(
        prompt_ids=[9999], max_tokens=1, decoding=pb.Decoding(rule="threshold")
    )
    with (
        grpc.insecure_channel(demo.shard.address) as channel,
        pytest.raises(grpc.RpcError, match="holds 9999"),
    ):
        next(shard_pb2_grpc.ShardStub(channel).Generate(request))
