"""The body of OpenAI's /v1/responses. Nothing is stored, so each call brings its whole history."""

from typing import Annotated, Any, Literal

from pydantic import Discriminator, Tag

from demask import Prompt
from demask_router.call import Call
from demask_router.http.bodies import Fields, Items, Json, TextPart, text_of
from demask_router.http.dialects.completions import NamedSchema
from demask_router.http.dialects.dialect import OPENAI_LABELS, Generation, thinking_switch
from demask_router.http.dialects.response_writer import Response, ResponseWriter
from demask_router.model import Model


class ResponseText(TextPart):
    type: Literal["input_text", "output_text", "reasoning_text"]


class Item(Fields):
    labels = ("id", "status", "phase", "name", "summary", "parsed_arguments")


class MessageItem(Item):
    type: Literal["message"] = "message"
    role: str
    content: str | Items[ResponseText]


class ReasoningItem(Item):
    type: Literal["reasoning"]
    content: Items[ResponseText] = []


class CallItem(Item):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class ResultItem(Item):
    type: Literal["function_call_output"]
    call_id: str
    output: str | Items[ResponseText]


def _type_of(item: Any) -> str:
    kind = item.get("type") if isinstance(item, dict) else None
    return ascii(kind or "message").strip("'")[:80]


InputItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[ReasoningItem, Tag("reasoning")]
    | Annotated[CallItem, Tag("function_call")]
    | Annotated[ResultItem, Tag("function_call_output")],
    Discriminator(_type_of),
]


class FunctionTool(Fields):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def in_chat_form(self) -> Json:
        function = {name: value for name, value in self if name != "type" and value is not None}
        return {"type": "function", "function": function}


class AllowedTools(Fields):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Items[FunctionTool]

    def in_chat_form(self) -> Json:
        tools = [tool.in_chat_form() for tool in self.tools]
        return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": tools}}


class TextFormat(NamedSchema):
    type: Literal["text", "json_object", "json_schema"]


class TextOptions(Fields):
    neutral = {"verbosity": ("medium",)}

    format: TextFormat = TextFormat(type="text")


class ReasoningOptions(Fields):
    labels = ("summary", "generate_summary")

    effort: Literal["none"] | None = None
    """It turns thinking off. Degrees of effort are not supported."""


class ResponseBody(Generation):
    """Answers a history of items."""

    # `max_tool_calls` limits only the tools that OpenAI runs itself.
    labels = (*OPENAI_LABELS, "stream_options", "max_tool_calls")
    neutral = {
        "previous_response_id": (),
        "conversation": (),
        "prompt": (),
        "background": (False,),
        "truncation": ("disabled",),
        "top_logprobs": (0,),
        "include": ([], ["reasoning.encrypted_content"]),
    }
    sources = {
        "prompt": ("input",),
        "messages": ("input",),
        "max_tokens": ("max_output_tokens",),
        "json_schema": ("text",),
    }
    id_prefix = "resp_"
    reply_type = Response

    input: str | Items[InputItem]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Items[FunctionTool] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionTool | AllowedTools = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()

    def prompts(self, model: Model) -> list[Prompt]:
        turns: list[Json] = []
        if self.instructions:
            turns.append({"role": "system", "content": self.instructions})
        if isinstance(self.input, str):
            return [[*turns, {"role": "user", "content": self.input}]]
        for item in self.input:
            _add_item(turns, item)
        return [turns]

    def translated_options(self, model: Model) -> Json:
        choice, text_format = self.tool_choice, self.text.format
        switch = thinking_switch(model, is_on=False) if self.reasoning.effort else {}
        return {
            "max_tokens": self.max_output_tokens,
            "tools": [tool.in_chat_form() for tool in self.tools],
            "tool_choice": choice if isinstance(choice, str) else choice.in_chat_form(),
            "json_schema": None if text_format.type == "text" else text_format.json_schema(),
            "chat_template_kwargs": switch,  # Even if it is empty, it sets reasoning apart.
        }

    def writer(self, call: Call) -> ResponseWriter:
        repeated = {"instructions", "max_output_tokens", "tools", "tool_choice"}
        settings = self.model_dump(include=repeated)
        settings["parallel_tool_calls"] = (self.model_extra or {}).get("parallel_tool_calls", True)
        return ResponseWriter(call, self.return_token_ids, settings)


def _add_item(turns: list[Json], item: InputItem) -> None:
    """The reasoning, the message and the calls of one answer are items apart, but one turn."""
    match item:
        case ResultItem():
            output = text_of(item.output)
            turns.append({"role": "tool", "content": output, "tool_call_id": item.call_id})
        case CallItem():
            function = {"name": item.name, "arguments": item.arguments}
            call = {"id": item.call_id, "function": function}
            _assistant_turn(turns).setdefault("tool_calls", []).append(call)
        case ReasoningItem():
            turn = _assistant_turn(turns)
            turn["reasoning"] = turn.get("reasoning", "") + text_of(item.content)
        case MessageItem(role="assistant"):
            _assistant_turn(turns)["content"] += text_of(item.content)
        case MessageItem():
            role = "system" if item.role == "developer" else item.role
            turns.append({"role": role, "content": text_of(item.content)})


def _assistant_turn(turns: list[Json]) -> Json:
    if not turns or turns[-1]["role"] != "assistant":
        turns.append({"role": "assistant", "content": ""})
    return turns[-1]
