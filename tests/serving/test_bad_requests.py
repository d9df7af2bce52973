import math
import re

import grpc
import pytest

from demask import DemaskError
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
    ([5] * 2048, {}, "prompt is too long.*2048"),
    ("x" * 100_000, {}, "prompt is too long.*2048"),
    ([5] * 2000, {"max_tokens": 49}, "max_tokens must be from 1 to 48"),
    (
        [5] * 2000,
        {"max_tokens": 48, "block_length": 5},
        "max_tokens must be from 1 to 45.*block_length 5",
    ),
    ([5, 768], {}, "token_ids holds 768.*0 to 767"),
    ([-1], {}, "token_ids holds -1.*0 to 767"),
    ([5, 1], {}, "mask id 1 at index 1"),
    ([2**40], {}, "ids cannot be"),
    ("\ud800", {}, "text cannot be"),
    ([{"role": "wizard", "content": "x"}], {}, r"messages\[0\].role must be one of system, user"),
    ([{"role": "user", "content": "x", "name": "n"}], {}, "name"),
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
    ("x", {"stop_token_ids": [768]}, "stop_token_ids holds 768"),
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
    ("x", {"frequency_penalty": 1}, "frequency_penalty is not a supported setting"),
    ("x", {"json_schema": "{}"}, "json_schema is not a supported setting"),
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


def test_the_whole_context_can_be_used(demo):
    reply = demo.client.generate([5] * 2040, ignore_eos=True)
    assert (len(reply.token_ids), reply.finish_reason) == (8, "length")


@pytest.mark.parametrize(
    ("prompt", "options"), [("text", {}), (user("chat"), {}), ([5], {"stop": "."})]
)
def test_text_needs_a_tokenizer(reference, prompt, options):
    with pytest.raises(DemaskError, match=r"INVALID_ARGUMENT.*needs a tokenizer"):
        reference.client.generate(prompt, **options)


def test_a_field_from_a_newer_client_is_not_ignored(demo):
    request = pb.GenerateRequest(text="x")
    request.decoding.MergeFromString(b"\x98\x06\x01")  # field 99
    with (
        grpc.insecure_channel(demo.address) as channel,
        pytest.raises(grpc.RpcError, match="field 99 of Decoding"),
    ):
        InferenceStub(channel).Generate(request)


def test_a_shard_does_not_trust_its_caller(demo):
    request = shard_pb2.ShardGenerateRequest(
        prompt_ids=[9999], max_tokens=1, decoding=pb.Decoding(rule="threshold")
    )
    with (
        grpc.insecure_channel(demo.shard.address) as channel,
        pytest.raises(grpc.RpcError, match="holds 9999"),
    ):
        next(shard_pb2_grpc.ShardStub(channel).Generate(request))
