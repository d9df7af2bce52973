"""`echo` on /v1/completions: each choice begins with its prompt, which can be scored too."""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from copy import copy
from typing import NamedTuple

from demask.errors import invalid
from demask.v1 import inference_pb2 as pb
from demask_common.checks import check_token_ids
from demask_router.call import Call
from demask_router.http.bodies import Json
from demask_router.http.dialects.logprobs import prompt_logprobs
from demask_router.model import Model
from demask_router.prompts import read_prompt
from demask_router.router import Events, Router
from demask_router.validation import check_prompt_length, prepare


class Echo(NamedTuple):
    token_ids: Sequence[int]
    text: str
    logprobs: Json | None = None


async def echoing(
    router: Router, call: Call, model: Model, echoes: list[Echo], top_logprobs: int | None
) -> Events:
    """Fills `echoes`, with one for each prompt, and then yields the call's events.

    The prompts are scored unless `top_logprobs` is None.
    """
    first = call.requests[0]
    wants_answers = not (first.HasField("max_tokens") and first.max_tokens == 0)
    with router.admitting(call.caller):
        router.check_tokens(call.caller)
        echoes += [await _read(request, model) for request in call.requests]
        # Scoring can take long, so what generating would refuse is refused before it.
        for request in call.requests if wants_answers else [_shortest(first)]:
            await prepare(request, model)
    call.model = model
    call.model_name = router.pool.catalog.name_of(model, first.model)
    call.prompt_ids = [echo.token_ids for echo in echoes]
    while True:
        scorer = await _add_scores(router, call, echoes, top_logprobs)
        if not wants_answers:
            break
        async with aclosing(router.generate(call)) as events:
            first_event = await anext(events)
            if scorer not in (None, call.model):
                call.begun = False
                continue  # The weights changed in between, so the prompts are scored again.
            yield first_event
            async for event in events:
                yield event
        return

    call.model = scorer or model
    ending = pb.Ending(
        finish_reason=pb.FINISH_REASON_LENGTH,
        dtype=call.model.info.dtype,
        quantization=call.model.info.quantization,
        revision=call.model.info.revision,
        weights_version=call.model.info.weights_version,
    )
    for index in range(call.choices):
        yield index, pb.GenerateStreamResponse(ending=ending)


def _shortest(request: pb.GenerateRequest) -> pb.GenerateRequest:
    """A copy with the same options, whose prompt and answer fit any context."""
    shortest = copy(request)
    shortest.text = "a"
    shortest.max_tokens = 1
    return shortest


async def _add_scores(
    router: Router, call: Call, echoes: list[Echo], top_logprobs: int | None
) -> Model | None:
    """Returns the model that gave the scores, if any were needed."""
    if top_logprobs is None:
        return None
    assert call.model and call.model.tokenizer
    # Nothing precedes the first token, so it has no score.
    scored = [index for index, echo in enumerate(echoes) if len(echo.token_ids) > 1]
    requests = [_score_request(call.requests[i], echoes[i].token_ids, top_logprobs) for i in scored]
    scoring = Call.for_scoring(call.caller, requests, call.deadline)
    responses = await router.score(scoring) if requests else []
    scores = dict(zip(scored, responses, strict=True))
    for index, echo in enumerate(echoes):
        score = scores.get(index, pb.ScoreResponse())
        arguments = (call.model.tokenizer, echo.token_ids, score)
        echoes[index] = echo._replace(logprobs=await asyncio.to_thread(prompt_logprobs, *arguments))
    return scoring.model


async def _read(request: pb.GenerateRequest, model: Model) -> Echo:
    token_ids = (await read_prompt(request, model)).token_ids
    check_prompt_length(len(token_ids), model)
    if not token_ids:
        raise invalid("prompt is empty; it needs at least 1 token", "prompt")
    if request.HasField("text"):
        return Echo(token_ids, request.text)
    check_token_ids("prompt", token_ids, model.info)
    decode = model.tokenizer_for("echo", "echo").decode
    return Echo(token_ids, await asyncio.to_thread(decode, token_ids, keep_control_tokens=True))


def _score_request(
    request: pb.GenerateRequest, token_ids: Sequence[int], top_logprobs: int
) -> pb.ScoreRequest:
    context = pb.GenerateRequest(
        token_ids=pb.TokenIds(ids=token_ids[:1]),
        top_logprobs=top_logprobs,
        model=request.model,
        shard=request.shard,
        priority=request.priority,
        cache_salt=request.cache_salt,
    )
    return pb.ScoreRequest(context=context, token_ids=pb.TokenIds(ids=token_ids[1:]))
