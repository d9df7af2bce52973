"""The replies of Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Any

from demask.errors import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_router.http.bodies import Json
from demask_router.http.dialects.dialect import Work
from demask_router.http.dialects.sections import Kind, SectionWriter
from demask_router.http.errors import anthropic_body_of
from demask_router.http.event_stream import ServerEvent

STOP_REASONS = {
    pb.FINISH_REASON_STOP: "end_turn",
    pb.FINISH_REASON_LENGTH: "max_tokens",
    pb.FINISH_REASON_TOOL_CALLS: "tool_use",
}
BLOCK_TYPES = {"reasoning": "thinking", "text": "text"}


class AnthropicMessage(Work):
    id: str
    type: str
    role: str
    model: str
    content: list[Json]
    stop_reason: str | None
    stop_sequence: str | None
    usage: dict[str, int]


class MessageWriter(SectionWriter):
    def whole(self) -> AnthropicMessage:
        ending = self.endings[0]
        message = self._in_progress()
        message.update(self.work())  # type: ignore[typeddict-item]
        message["content"] = [_text_block(kind, text) for kind, text in self.texts()]
        for call in self.answer().tool_calls:
            message["content"].append(_call_block(call, json.loads(call.arguments)))
        message["stop_reason"] = STOP_REASONS[ending.finish_reason]
        if ending.stop_string and ending.finish_reason == pb.FINISH_REASON_STOP:
            message["stop_reason"] = "stop_sequence"
            message["stop_sequence"] = ending.stop_string
        # Anthropic counts cached tokens apart from the other input.
        usage = ending.usage
        message["usage"] = {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
        }
        return message

    def opening(self) -> Iterator[ServerEvent]:
        yield _event("message_start", message=self._in_progress())

    def section_begins(self, kind: Kind) -> Iterator[ServerEvent]:
        yield self._block_event("start", content_block=_text_block(kind, ""))

    def section_grows(self, kind: Kind, text: str) -> ServerEvent:
        name = BLOCK_TYPES[kind]
        return self._block_event("delta", delta={"type": f"{name}_delta", name: text})

    def section_ends(self, kind: Kind, whole_text: str) -> Iterator[ServerEvent]:
        yield self._block_event("stop")

    def call_section(self, call: pb.ToolCall) -> Iterator[ServerEvent]:
        delta = {"type": "input_json_delta", "partial_json": call.arguments}
        yield self._block_event("start", content_block=_call_block(call, {}))
        yield self._block_event("delta", delta=delta)
        yield self._block_event("stop")

    def closing(self) -> Iterator[ServerEvent]:
        message = self.whole()
        delta = {"stop_reason": message["stop_reason"], "stop_sequence": message["stop_sequence"]}
        yield _event("message_delta", delta=delta, usage=message["usage"], **self.work())
        yield _event("message_stop")

    def failure(self, error: DemaskError) -> Iterator[ServerEvent]:
        yield ServerEvent(anthropic_body_of(error), "error")

    def _in_progress(self) -> AnthropicMessage:
        return AnthropicMessage(
            id=self.call.id,
            type="message",
            role="assistant",
            model=self.call.model_name,
            content=[],
            stop_reason=None,
            stop_sequence=None,
            usage={"input_tokens": len(self.call.prompt_ids[0]), "output_tokens": 0},
        )

    def _block_event(self, change: str, **fields: Any) -> ServerEvent:
        return _event(f"content_block_{change}", index=self.section, **fields)


def _event(name: str, **fields: Any) -> ServerEvent:
    return ServerEvent({"type": name, **fields}, name)


def _text_block(kind: Kind, text: str) -> Json:
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {"type": "text", "text": text}


def _call_block(call: pb.ToolCall, arguments: Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
