"""The body and the reply of /v1/infill."""

from collections.abc import Sequence
from typing import Annotated, Any, NotRequired

from pydantic import Field, ValidationError, ValidatorFunctionWrapHandler, WrapValidator
from pydantic_core import PydanticCustomError
from typing_extensions import TypedDict

from demask import Hole, Options
from demask.infilling import infill_request
from demask.replies import FINISH_REASONS
from demask.v1 import inference_pb2 as pb
from demask_router.call import Call
from demask_router.http.bodies import Body, Fields, Items, Json
from demask_router.http.dialects.logprobs import chat_logprobs, positions_of
from demask_router.infilling.layout import MAX_PARTS, check_parts
from demask_router.tokenizer import ModelTokenizer


class HolePart(Fields):
    hole: int
    """The most tokens that it takes."""


def _explained(part: Any, validate: ValidatorFunctionWrapHandler) -> Any:
    """pydantic would name only the first of the forms that a part may have."""
    try:
        return validate(part)
    except ValidationError:
        forms = 'it must be text, a list of token ids, or a hole such as {"hole": 4}'
        raise PydanticCustomError("part", forms) from None


Part = Annotated[str | HolePart | Items[int], WrapValidator(_explained)]


class Fill(TypedDict):
    text: str
    token_ids: list[int]
    finish_reason: str | None
    logprobs: NotRequired[Json]  # in the form of a chat completion's
    fixed_at: NotRequired[list[int]]


class Infilled(TypedDict):
    id: str
    model: str
    fills: list[Fill]
    steps: int
    seed: int
    weights_version: str
    usage: dict[str, int]


class InfillBody(Body):
    """Fills each hole among `parts`, which are otherwise raw text or token ids."""

    passed_on = Options.__annotations__.keys()

    parts: Annotated[Items[Part], Field(max_length=MAX_PARTS)]

    def request(self) -> pb.InfillRequest:
        parts = [Hole(part.hole) if isinstance(part, HolePart) else part for part in self.parts]
        options: Any = self.model_extra
        request = infill_request(parts, options)
        check_parts(request)
        return request

    def reply(self, call: Call, fills: Sequence[pb.GenerateResponse]) -> Infilled:
        assert call.model and call.model.tokenizer
        last = fills[-1].ending
        tokens = sum(len(fill.token_ids) for fill in fills)
        return Infilled(
            id=call.id,
            model=call.model_name,
            fills=[_fill_of(fill, call.model.tokenizer) for fill in fills],
            steps=last.stats.steps,
            seed=last.seed,
            weights_version=last.weights_version,
            usage={
                "prompt_tokens": last.usage.prompt_tokens,
                "completion_tokens": tokens,
                "total_tokens": last.usage.prompt_tokens + tokens,
            },
        )


def _fill_of(reply: pb.GenerateResponse, tokenizer: ModelTokenizer) -> Fill:
    fill = Fill(
        text=reply.text,
        token_ids=list(reply.token_ids),
        finish_reason=FINISH_REASONS[reply.ending.finish_reason],
    )
    if reply.logprobs:
        positions = positions_of(tokenizer, reply, opens_answer=True)
        fill["logprobs"] = chat_logprobs(positions, ranked=bool(reply.top_logprobs))
        fill["fixed_at"] = list(reply.fixed_at)
    return fill
