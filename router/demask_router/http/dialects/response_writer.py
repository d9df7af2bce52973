"""The replies of OpenAI's /v1/responses."""

import itertools
import time
from collections.abc import Iterator
from typing import Any

from demask.errors import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_router.call import Call
from demask_router.http.bodies import Json
from demask_router.http.dialects.dialect import Work
from demask_router.http.dialects.sections import Kind, SectionWriter
from demask_router.http.errors import body_of
from demask_router.http.event_stream import ServerEvent

PART_TYPES = {"reasoning": "reasoning_text", "text": "output_text"}


class Response(Work):
    """It also repeats the call's instructions, tools and limit."""

    id: str
    object: str
    created_at: int
    model: str
    status: str
    incomplete_details: dict[str, str] | None
    output: list[Json]
    usage: Json | None
    store: bool


class ResponseWriter(SectionWriter):
    def __init__(self, call: Call, with_token_ids: bool, settings: Json) -> None:
        """`settings` are the fields of the body that a reply repeats."""
        super().__init__(call, with_token_ids)
        self._settings: Any = settings
        self._created = int(time.time())
        self._sequence = itertools.count()

    def whole(self) -> Response:
        ending = self.endings[0]
        response = self._in_progress()
        response.update(self.work())  # type: ignore[typeddict-item]
        response["status"] = "completed"
        if ending.finish_reason == pb.FINISH_REASON_LENGTH:
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        for kind, text in self.texts():
            response["output"].append(self._text_item(kind, [_part(kind, text)], "completed"))
        response["output"] += map(_call_item, self.answer().tool_calls)
        response["usage"] = _usage(ending.usage)
        return response

    def opening(self) -> Iterator[ServerEvent]:
        yield self._event("response.created", response=self._in_progress())
        yield self._event("response.in_progress", response=self._in_progress())

    def section_begins(self, kind: Kind) -> Iterator[ServerEvent]:
        yield self._item_event("added", self._text_item(kind, [], "in_progress"))
        yield self._part_event(kind, "content_part.added", part=_part(kind, ""))

    def section_grows(self, kind: Kind, text: str) -> ServerEvent:
        return self._part_event(kind, f"{PART_TYPES[kind]}.delta", delta=text, logprobs=[])

    def section_ends(self, kind: Kind, whole_text: str) -> Iterator[ServerEvent]:
        part = _part(kind, whole_text)
        yield self._part_event(kind, f"{PART_TYPES[kind]}.done", text=whole_text, logprobs=[])
        yield self._part_event(kind, "content_part.done", part=part)
        yield self._item_event("done", self._text_item(kind, [part], "completed"))

    def call_section(self, call: pb.ToolCall) -> Iterator[ServerEvent]:
        item = _call_item(call)
        place = {"item_id": item["id"], "output_index": self.section}
        name = "response.function_call_arguments"
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield self._event(f"{name}.delta", delta=call.arguments, **place)
        yield self._event(f"{name}.done", name=call.name, arguments=call.arguments, **place)
        yield self._item_event("done", item)

    def closing(self) -> Iterator[ServerEvent]:
        response = self.whole()
        yield self._event(f"response.{response['status']}", response=response)

    def failure(self, error: DemaskError) -> Iterator[ServerEvent]:
        # The API has the details at the top level, but OpenAI's client raises only for `error`.
        details = body_of(error)["error"]
        yield self._event(
            "error", error=details, code=details["code"], message=error.message, param=error.field
        )

    def _in_progress(self) -> Response:
        response = Response(
            id=self.call.id,
            object="response",
            created_at=self._created,
            model=self.call.model_name,
            status="in_progress",
            incomplete_details=None,
            output=[],
            usage=None,
            store=False,
        )
        response.update(self._settings)
        return response

    def _item_id(self, kind: Kind) -> str:
        prefix = "rs_" if kind == "reasoning" else "msg_"
        return prefix + self.call.id.removeprefix("resp_")

    def _text_item(self, kind: Kind, content: list[Json], status: str) -> Json:
        item = {"id": self._item_id(kind), "content": content, "status": status}
        if kind == "reasoning":
            return item | {"type": "reasoning", "summary": []}
        return item | {"type": "message", "role": "assistant"}

    def _item_event(self, change: str, item: Json) -> ServerEvent:
        return self._event(f"response.output_item.{change}", output_index=self.section, item=item)

    def _part_event(self, kind: Kind, name: str, **fields: Any) -> ServerEvent:
        place = {"item_id": self._item_id(kind), "output_index": self.section, "content_index": 0}
        return self._event(f"response.{name}", **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> ServerEvent:
        return ServerEvent({"type": name, "sequence_number": next(self._sequence), **fields}, name)


def _part(kind: Kind, text: str) -> Json:
    part: Json = {"type": PART_TYPES[kind], "text": text}
    return part | {"annotations": []} if kind == "text" else part


def _call_item(call: pb.ToolCall) -> Json:
    return {
        "type": "function_call",
        "id": "fc_" + call.id.removeprefix("call_"),
        "call_id": call.id,
        "name": call.name,
        "arguments": call.arguments,
        "status": "completed",
    }


def _usage(usage: pb.Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
