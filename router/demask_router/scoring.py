"""From a caller's ScoreRequest to one that a shard can run, and from the shard's commit back."""

import math

from demask.errors import Reason, invalid, unsupported
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask_common.checks import check_generation, refuse_unknown_fields, resolve_decoding
from demask_router.model import Model
from demask_router.prompts import CHAT_FIELDS, read_prompt
from demask_router.validation import Prepared, check_chat_length, check_prompt_length

DEFAULT_SAMPLES = 128  # as in LLaDA's paper
CONTEXT_FIELDS = (
    *("chat", "text", "token_ids", *CHAT_FIELDS),
    *("model", "shard", "priority", "cache_salt", "top_logprobs", "decoding", "seed"),
)


async def prepare_scoring(request: pb.ScoreRequest, model: Model) -> Prepared:
    context = request.context
    check_chat_length(context.chat, model)
    refuse_unknown_fields(request)
    for field, _ in [*context.ListFields(), *context.decoding.ListFields()]:
        if field.name not in CONTEXT_FIELDS:
            raise unsupported(f"{field.name} does not apply to scoring", field.name)
    if request.HasField("samples") and request.method != "elbo":
        raise unsupported("samples applies only to method 'elbo'", "samples")

    prompt = await read_prompt(context, model)
    check_prompt_length(len(prompt.token_ids), model)
    scoring = shard_pb2.Scoring(
        token_ids=await _read_continuation(request, model),
        method=request.method or "chain",
        samples=request.samples if request.HasField("samples") else DEFAULT_SAMPLES,
    )
    decoding = resolve_decoding(pb.Decoding(), model.info)
    decoding.seed = context.decoding.seed
    decoding.ClearField("min_tokens")  # A shard's default may exceed the continuation's length.
    prepared = shard_pb2.ShardGenerateRequest(
        prompt_ids=prompt.token_ids,
        scoring=scoring,
        max_tokens=len(scoring.token_ids),
        decoding=decoding,
        fingerprint=model.fingerprint,
        logprobs=True,
        top_logprobs=context.top_logprobs,
        priority=context.priority,
        cache_salt=context.cache_salt,
    )
    check_generation(prepared, model.info)
    return Prepared(prepared)


async def _read_continuation(request: pb.ScoreRequest, model: Model) -> list[int]:
    if request.HasField("token_ids"):
        return list(request.token_ids.ids)
    if not request.HasField("text"):
        message = "continuation is missing: set text or token_ids"
        raise invalid(message, "continuation", Reason.MISSING_REQUIRED_PARAMETER)
    # This refusal names the continuation, where `read_prompt` would name the prompt.
    model.tokenizer_for("a continuation of text", "continuation")
    return list((await read_prompt(pb.GenerateRequest(text=request.text), model)).token_ids)


def score_of(reply: pb.GenerateResponse) -> pb.ScoreResponse:
    return pb.ScoreResponse(
        logprob=math.fsum(reply.logprobs),
        token_ids=reply.token_ids,
        token_logprobs=reply.logprobs,
        top_logprobs=reply.top_logprobs,
        ending=reply.ending,
    )
