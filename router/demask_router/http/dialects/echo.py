"""`echo` on /v1/completions: each choice begins with its prompt, which can be scored too."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from demask.v1 import inference_pb2 as pb
from demask_common.checks import check_token_ids
from demask_router.call import Call
from demask_router.http.bodies import Json
from demask_router.http.dialects.logprobs import prompt_logprobs
from demask_router.model import Model
from demask_router.prompts import read_prompt
from demask_router.router import Events, Router
from demask_router.validation import check_prompt_length


class Echo(NamedTuple):
    token_ids: Sequence[int]
    text: str
    logprobs: Json | None = None


async def echoes_of(
    router: Router, call: Call, model: Model, ranked_tokens: int | None
) -> list[Echo]:
    """One for each prompt. If `ranked_tokens` is None, none is scored."""
    with router.admitting():
        echoes = [await _read(request, model) for request in call.requests]
    if ranked_tokens is None:
        return echoes

    # Nothing precedes the first token, so it has no score.
    scored = [index for index, echo in enumerate(echoes) if len(echo.token_ids) > 1]
    requests = [
        _score_request(call.requests[i], echoes[i].token_ids, ranked_tokens) for i in scored
    ]
    responses = await router.score(requests, call.deadline) if requests else []
    scores = dict(zip(scored, responses, strict=True))
    tokenizer = model.tokenizer_for("echo", "echo")
    for index, echo in enumerate(echoes):
        score = scores.get(index, pb.ScoreResponse())
        logprobs = await asyncio.to_thread(prompt_logprobs, tokenizer, echo.token_ids, score)
        echoes[index] = echo._replace(logprobs=logprobs)
    return echoes


async def without_answers(call: Call, echoes: list[Echo], model: Model, name: str) -> Events:
    """The events of a call that wants only its echoes."""
    call.model, call.model_name = model, name
    call.prompt_ids = [echo.token_ids for echo in echoes]
    info = model.info
    ending = pb.Ending(
        finish_reason=pb.FINISH_REASON_LENGTH,
        dtype=info.dtype,
        quantization=info.quantization,
        revision=info.revision,
    )
    for index in range(call.choices):
        yield index, pb.GenerateStreamResponse(ending=ending)


async def _read(request: pb.GenerateRequest, model: Model) -> Echo:
    token_ids = (await read_prompt(request, model)).token_ids
    check_prompt_length(len(token_ids), model)
    if request.HasField("text"):
        return Echo(token_ids, request.text)
    check_token_ids("prompt", token_ids, model.info)
    decode = model.tokenizer_for("echo", "echo").decode
    return Echo(token_ids, await asyncio.to_thread(decode, token_ids, keep_control_tokens=True))


def _score_request(
    request: pb.GenerateRequest, token_ids: Sequence[int], ranked_tokens: int
) -> pb.ScoreRequest:
    context = pb.GenerateRequest(
        token_ids=pb.TokenIds(ids=token_ids[:1]),
        top_logprobs=ranked_tokens,
        model=request.model,
        shard=request.shard,
        priority=request.priority,
        cache_salt=request.cache_salt,
    )
    return pb.ScoreRequest(context=context, token_ids=pb.TokenIds(ids=token_ids[1:]))
