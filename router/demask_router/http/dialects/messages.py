"""The body of Anthropic's /v1/messages."""

from typing import Annotated, Literal

from pydantic import Field

from demask import Prompt
from demask.errors import invalid
from demask_router.call import Call
from demask_router.http.bodies import Fields, Items, Json, text_of
from demask_router.http.dialects.completions import ChatText, NamedSchema
from demask_router.http.dialects.dialect import Generation, thinking_switch
from demask_router.http.dialects.message_writer import AnthropicMessage, MessageWriter
from demask_router.model import Model


class ThinkingBlock(Fields):
    labels = ("signature",)

    type: Literal["thinking"]
    thinking: str


class ToolUseBlock(Fields):
    labels = ("cache_control", "caller")

    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultBlock(Fields):
    labels = ("cache_control", "is_error")  # No chat template has a place for either.

    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Items[ChatText] = ""


Block = Annotated[
    ChatText | ThinkingBlock | ToolUseBlock | ToolResultBlock, Field(discriminator="type")
]


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: str | Items[Block]

    def as_turns(self) -> list[Json]:
        """Each result of a tool is a turn of its own, ahead of the rest of the message."""
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        results = []
        turn: Json = {"role": self.role, "content": "", "reasoning": "", "tool_calls": []}
        for block in self.content:
            match block:
                case ChatText():
                    turn["content"] += block.text
                case ThinkingBlock():
                    turn["reasoning"] += block.thinking
                case ToolUseBlock():
                    function = {"name": block.name, "arguments": block.input}
                    turn["tool_calls"].append({"id": block.id, "function": function})
                case ToolResultBlock():
                    result = {"content": text_of(block.content), "tool_call_id": block.tool_use_id}
                    results.append({"role": "tool", **result})
        has_only_results = results and len(results) == len(self.content)
        return results if has_only_results else [*results, turn]


class CustomTool(Fields):
    labels = ("cache_control", "eager_input_streaming")

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: Json
    strict: bool | None = None

    def in_chat_form(self) -> Json:
        fields = {
            "name": self.name,
            "description": self.description,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        function = {name: value for name, value in fields.items() if value is not None}
        return {"type": "function", "function": function}


class ToolPolicy(Fields):
    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False

    def in_chat_form(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class ThinkingOptions(Fields):
    labels = ("display",)
    neutral = {"budget_tokens": ()}

    type: Literal["disabled", "adaptive", "enabled"]


class OutputFormat(NamedSchema):
    type: Literal["json_schema"]


class OutputConfig(Fields):
    neutral = {"effort": ("high",)}

    format: OutputFormat | None = None


class MessageBody(Generation):
    """Answers a chat. If its last message is the assistant's, the answer goes on from there."""

    labels = ("metadata", "service_tier", "cache_control", "inference_geo")
    sources = {
        "prompt": ("messages",),
        "continue_final_message": ("messages",),
        "stop": ("stop_sequences",),
        "json_schema": ("output_config",),
    }
    id_prefix = "msg_"
    reply_type = AnthropicMessage

    messages: Annotated[Items[Turn], Field(min_length=1)]
    system: str | Items[ChatText] = ""
    stop_sequences: Items[str] | None = None
    tools: Items[CustomTool] = []
    tool_choice: ToolPolicy = ToolPolicy(type="auto")
    thinking: ThinkingOptions = ThinkingOptions(type="disabled")
    output_config: OutputConfig = OutputConfig()

    def prompts(self, model: Model) -> list[Prompt]:
        system = [{"role": "system", "content": text_of(self.system)}] if self.system else []
        return [system + [turn for message in self.messages for turn in message.as_turns()]]

    def translated_options(self, model: Model) -> Json:
        switch = thinking_switch(model, is_on=self.thinking.type != "disabled")
        if self.thinking.type == "enabled" and not switch:
            raise invalid(f"thinking cannot be turned on for {model.info.name}", "thinking")
        output_format = self.output_config.format
        return {
            "stop": self.stop_sequences,
            "tools": [tool.in_chat_form() for tool in self.tools],
            "tool_choice": self.tool_choice.in_chat_form(),
            "parallel_tool_calls": False if self.tool_choice.disable_parallel_tool_use else None,
            "json_schema": output_format.json_schema() if output_format else None,
            "continue_final_message": True if self.messages[-1].role == "assistant" else None,
            "chat_template_kwargs": switch,  # Even if it is empty, it sets reasoning apart.
        }

    def writer(self, call: Call) -> MessageWriter:
        return MessageWriter(call, self.return_token_ids)
