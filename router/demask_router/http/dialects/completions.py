"""The bodies of OpenAI's /v1/chat/completions and /v1/completions."""

from abc import abstractmethod
from typing import Annotated, Any, Literal

from pydantic import Field

from demask import Prompt
from demask.errors import invalid
from demask.v1 import inference_pb2 as pb
from demask_common.checks import drop_idle_settings, resolve_decoding, settings_among
from demask_common.settings import MAX_TOP_LOGPROBS, PENALTIES
from demask_router.call import MAX_CHOICES, Call
from demask_router.http.bodies import Fields, Items, Json, TextPart, text_of
from demask_router.http.dialects.completion_writer import Completion, CompletionWriter, Extras
from demask_router.http.dialects.dialect import (
    ANY_OBJECT,
    OPENAI_LABELS,
    Generation,
    thinking_switch,
)
from demask_router.model import Model
from demask_router.structure.planning import constraint_of
from demask_router.validation import check_prompt_length

RankedTokens = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class ChatText(TextPart):
    type: Literal["text"]


class ChatMessage(Fields):
    # OpenAI's client and others add these to the replies that they send back.
    labels = ("parsed", "annotations", "id", "cache_control", "provider_specific_fields")

    role: str
    content: str | Items[ChatText] = ""
    name: str = ""
    tool_calls: Items[Json] = []
    tool_call_id: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    """Another name for `reasoning`."""

    def as_turn(self) -> Json:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": text_of(self.content),
            "name": self.name,
            "tool_calls": self.tool_calls,
            "tool_call_id": self.tool_call_id,
            "reasoning": self.reasoning or self.reasoning_content,
        }


class NamedSchema(Fields):
    labels = ("name", "description", "strict")  # Every schema is enforced.
    passed_on = ("schema",)  # pydantic keeps that name for itself.

    def json_schema(self) -> Any:
        return (self.model_extra or {}).get("schema", ANY_OBJECT)


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema = NamedSchema()

    def options(self) -> Json:
        return {} if self.type == "text" else {"json_schema": self.json_schema.json_schema()}


class StructuredOutputs(Fields):
    """vLLM's form of a constraint."""

    passed_on = ("json",)  # pydantic keeps that name for itself.

    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None

    def options(self) -> Json:
        schema = (self.model_extra or {}).get("json", ANY_OBJECT if self.json_object else None)
        given = {"json_schema": schema, **self.model_dump(include={"regex", "choice", "grammar"})}
        return {name: value for name, value in given.items() if value is not None}


class StreamOptions(Fields):
    labels = ("include_obfuscation",)

    include_usage: bool = False
    continuous_usage_stats: bool = False
    """With `include_usage`, every chunk has the usage so far."""


class Completing(Generation):
    """What both routes share."""

    labels = (*OPENAI_LABELS, "prediction")
    neutral = {
        "modalities": (["text"],),
        "verbosity": ("medium",),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "best_of": (1,),
        "skip_special_tokens": (True,),
    }
    sources = {
        "continuation": ("echo",),
        "prompt": ("messages",),
        "text": ("prompt",),
        "max_tokens": ("max_completion_tokens",),
        "json_schema": ("structured_outputs", "response_format"),
        "regex": ("structured_outputs",),
        "choice": ("structured_outputs",),
        "grammar": ("structured_outputs",),
    }
    reply_type = Completion

    n: Annotated[int, Field(ge=1)] = 1
    """How many choices each prompt gets. Choice i uses `seed` plus i."""
    max_completion_tokens: int | None = None
    stream_options: StreamOptions = StreamOptions()
    drafts: bool = False
    """A stream's choices also have a `draft` of the unfinished block, as it changes."""
    return_tail: bool = False
    """A finished choice also has a `tail`: the rest of its last block, from the stop id on."""
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    reasoning_effort: Literal["none"] | None = None
    """It turns thinking off. Degrees of effort are not supported."""

    @abstractmethod
    def ranked_tokens(self) -> int | None:
        """How many tokens to rank at each position. None asks for no log-probabilities."""

    def choices_per_prompt(self) -> int:
        return self.n

    def translated_options(self, model: Model) -> Json:
        if self.drafts and not self.stream:
            raise invalid("drafts needs stream", "drafts")
        formats = [self.response_format.options(), self.structured_outputs.options()]
        if all(formats):
            message = "structured_outputs cannot go with response_format: give one constraint"
            raise invalid(message, "structured_outputs")
        return {
            "max_tokens": self.max_completion_tokens,
            "drafts": self.drafts,
            "return_tail": self.return_tail,
            "logprobs": self.ranked_tokens() is not None,
            **formats[0],
            **formats[1],
        }

    def requests(self, model: Model) -> list[pb.GenerateRequest]:
        requests = super().requests(model)
        ranked = self.ranked_tokens() or 0
        # Where the likeliest token is the chosen one, no shard has to rank it.
        if ranked > 1 or not _picks_the_likeliest(requests[0], model):
            for request in requests:
                request.top_logprobs = ranked
        return requests

    def extras(self) -> Extras:
        has_usage = self.stream_options.include_usage
        return Extras(
            ranked_tokens=self.ranked_tokens(),
            token_ids=self.return_token_ids,
            final_usage=has_usage,
            running_usage=has_usage and self.stream_options.continuous_usage_stats,
        )


class ChatBody(Completing):
    """Answers a chat."""

    id_prefix = "chatcmpl-"
    neutral = Completing.neutral | {"echo": (False,)}

    messages: Annotated[Items[ChatMessage], Field(min_length=1)]
    logprobs: bool = False
    """Adds log-probabilities to each choice, and `fixed_at`."""
    top_logprobs: RankedTokens = 0
    add_generation_prompt: bool | None = None
    """It must be the opposite of `continue_final_message`."""

    def prompts(self, model: Model) -> list[Prompt]:
        check_generation_prompt(self.add_generation_prompt, self.model_extra or {})
        return [[message.as_turn() for message in self.messages]]

    def translated_options(self, model: Model) -> Json:
        options = super().translated_options(model)
        if self.reasoning_effort and (switch := thinking_switch(model, is_on=False)):
            options["chat_template_kwargs"] = switch
        return options

    def ranked_tokens(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs needs logprobs", "top_logprobs")
        return self.top_logprobs if self.logprobs else None

    def writer(self, call: Call) -> CompletionWriter:
        return CompletionWriter(call, self.extras(), is_chat=True)


class CompletionBody(Completing):
    """Continues raw text or token ids."""

    id_prefix = "cmpl-"

    prompt: str | Items[int] | Items[str | Items[int]]
    logprobs: RankedTokens | None = None
    """Adds log-probabilities, with so many of the likeliest tokens, and `fixed_at`."""
    echo: bool = False
    """Each choice begins with its prompt, which `logprobs` covers too. `max_tokens` may be 0."""

    def translated_options(self, model: Model) -> Json:
        options = super().translated_options(model)
        given = self.model_extra or {}
        if self.echo and given.get("suffix"):
            raise invalid("echo cannot go with suffix", "echo")
        if self.echo and self.logprobs is not None and not given.keys() & {"stop", "include_stop"}:
            # lm-eval takes the last entry for the answer's, so even a stop id must leave one.
            options["include_stop"] = True
        return options

    def prompts(self, model: Model) -> list[Prompt]:
        prompt: Any = self.prompt
        is_several = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        prompts: list[Prompt] = prompt if is_several else [prompt]
        if len(prompts) > MAX_CHOICES:
            message = f"prompt has {len(prompts)} prompts; the limit is {MAX_CHOICES}"
            raise invalid(message, "prompt")
        for each in prompts:
            if isinstance(each, list):
                check_prompt_length(len(each), model)
        return prompts

    def ranked_tokens(self) -> int | None:
        return self.logprobs

    def writer(self, call: Call) -> CompletionWriter:
        return CompletionWriter(call, self.extras(), is_chat=False)


def check_generation_prompt(add_generation_prompt: bool | None, options: Json) -> None:
    """vLLM's callers give both. Here one follows from the other."""
    if add_generation_prompt == bool(options.get("continue_final_message")):
        message = "add_generation_prompt must be false with continue_final_message, and else true"
        raise invalid(message, "add_generation_prompt")


def _picks_the_likeliest(request: pb.GenerateRequest, model: Model) -> bool:
    decoding = resolve_decoding(request.decoding, model.info)
    drop_idle_settings(decoding)
    rule_has_bias = decoding.rule == "credit" or (
        decoding.rule == "joint" and decoding.penalty_lambda
    )
    has_bias = rule_has_bias or settings_among(decoding, PENALTIES) or request.logit_bias
    may_have_grammar = request.tools or constraint_of(request)
    return not (decoding.temperature or has_bias or may_have_grammar)
