"""The replies of OpenAI's /v1/chat/completions and /v1/completions."""

import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple, NotRequired

from typing_extensions import TypedDict

from demask.errors import DemaskError
from demask.replies import FINISH_REASONS, Tail
from demask.tools import tool_call_of
from demask.v1 import inference_pb2 as pb
from demask_router.call import Call
from demask_router.http.bodies import Json
from demask_router.http.dialects.dialect import Work, Writer
from demask_router.http.dialects.echo import Echo
from demask_router.http.dialects.logprobs import chat_logprobs, positions_of, text_logprobs
from demask_router.http.errors import body_of
from demask_router.http.event_stream import ServerEvent

DONE = ServerEvent("[DONE]")
Added = pb.Commit | pb.GenerateResponse  # a part of an answer, or all of it


class Extras(NamedTuple):
    """What the caller wants beside the text."""

    ranked_tokens: int | None  # None if it wants no log-probabilities
    token_ids: bool
    final_usage: bool  # in a stream, as is the next
    running_usage: bool


class AssistantMessage(TypedDict):
    role: NotRequired[str]
    content: str | None
    reasoning: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[Json]]


class Choice(Work):
    index: int
    text: NotRequired[str]
    message: NotRequired[AssistantMessage]
    delta: NotRequired[AssistantMessage]
    logprobs: Json | None
    fixed_at: NotRequired[list[int]]
    draft: NotRequired[Json]
    tail: NotRequired[Json]
    finish_reason: str | None
    stop_reason: NotRequired[str]  # vLLM's name for the stop string that ended the answer


class CompletionUsage(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: dict[str, int]


class Completion(TypedDict):
    """A whole reply, or a chunk of a stream."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[Choice]
    usage: NotRequired[CompletionUsage | None]
    dtype: NotRequired[str]
    quantization: NotRequired[str]
    revision: NotRequired[str]
    weights_version: NotRequired[str]


class CompletionWriter(Writer):
    def __init__(self, call: Call, extras: Extras, is_chat: bool) -> None:
        super().__init__(call)
        self.echoes: list[Echo] = []  # If there are any, there is one for each prompt.
        self._extras = extras
        self._is_chat = is_chat
        self._created = int(time.time())
        self._tokens = 0  # in all the choices
        # These hold what a stream has sent of each choice.
        self._introduced: set[int] = set()
        self._characters = [0] * call.choices
        self._calls = [0] * call.choices

    def record(self, index: int, event: pb.GenerateStreamResponse) -> None:
        super().record(index, event)
        self._tokens += len(event.commit.token_ids)

    def whole(self) -> Completion:
        choices = []
        for index in range(self.call.choices):
            answer = self.answer(index)
            choice = self._choice(index, answer)
            if self._is_chat:
                choice["message"] = _message(answer)
                if answer.tool_calls and not answer.text:
                    choice["message"]["content"] = None
            choices.append(choice)
        reply = self._envelope("chat.completion", choices)
        reply["usage"] = self._usage()
        return reply

    def opening(self) -> Iterator[ServerEvent]:
        """Introduces several choices in index order, with an empty chunk each.

        OpenAI's client lists choices in the order in which they first appear, and then looks them
        up by index.
        """
        if self.call.choices > 1:
            for index in range(self.call.choices):
                yield from self.relay(index, pb.GenerateStreamResponse())

    def relay(self, index: int, event: pb.GenerateStreamResponse) -> Iterator[ServerEvent]:
        choice = self._choice(index, event.commit)
        self._characters[index] += len(event.commit.text)
        if self._is_chat:
            choice["delta"] = self._delta(index, event.commit)
        if event.HasField("draft"):
            choice["draft"] = _draft(event.draft)
        self._introduced.add(index)
        yield self._chunk([choice], with_usage=self._extras.running_usage)

    def closing(self) -> Iterator[ServerEvent]:
        if self._extras.final_usage:
            yield self._chunk([], with_usage=True)
        yield DONE

    def failure(self, error: DemaskError) -> Iterator[ServerEvent]:
        yield ServerEvent(body_of(error))
        yield DONE

    def _chunk(self, choices: list[Choice], with_usage: bool) -> ServerEvent:
        chunk = self._envelope("chat.completion.chunk", choices)
        if self._extras.final_usage:
            chunk["usage"] = self._usage() if with_usage else None
        return ServerEvent(chunk)

    def _envelope(self, chat_kind: str, choices: list[Choice]) -> Completion:
        assert self.call.model
        reply = Completion(
            id=self.call.id,
            object=chat_kind if self._is_chat else "text_completion",
            created=self._created,
            model=self.call.model_name,
            system_fingerprint=self.call.model.fingerprint[:16],
            choices=choices,
        )
        if ending := next(reversed(self.endings.values()), None):
            reply["dtype"] = ending.dtype
            reply["quantization"] = ending.quantization
            reply["revision"] = ending.revision
            reply["weights_version"] = ending.weights_version
        return reply

    def _choice(self, index: int, added: Added) -> Choice:
        choice = Choice(index=index, logprobs=None, finish_reason=None)
        if not self._is_chat:
            choice["text"] = added.text
        if self._extras.ranked_tokens is not None:
            choice["logprobs"] = self._logprobs(added, offset=self._characters[index])
            choice["fixed_at"] = list(added.fixed_at)
        if self.echoes:
            self._add_echo(choice, self.echoes[index // self.call.n])
        if self._extras.token_ids:
            choice["token_ids"] = list(added.token_ids)
            if index not in self._introduced:
                choice["prompt_token_ids"] = list(self.call.prompt_ids[index // self.call.n])
        if ending := self.endings.get(index):
            choice["finish_reason"] = FINISH_REASONS[ending.finish_reason]
            choice["steps"] = ending.stats.steps
            choice["seed"] = ending.seed
            if ending.HasField("tail"):
                choice["tail"] = asdict(Tail.from_message(ending.tail))
            if ending.stop_string:
                choice["stop_reason"] = ending.stop_string
        return choice

    def _add_echo(self, choice: Choice, echo: Echo) -> None:
        """Puts the prompt before a choice's first part, and moves the offsets of all its parts."""
        logprobs = choice["logprobs"]
        if logprobs:
            logprobs["text_offset"] = [len(echo.text) + each for each in logprobs["text_offset"]]
        if choice["index"] in self._introduced:
            return
        choice["text"] = echo.text + choice["text"]
        if logprobs and echo.logprobs:
            choice["logprobs"] = {key: echo.logprobs[key] + logprobs[key] for key in logprobs}

    def _delta(self, index: int, commit: pb.Commit) -> AssistantMessage:
        delta = _message(commit)
        if index in self._introduced:
            del delta["role"]
        for call in delta.get("tool_calls", []):
            call["index"] = self._calls[index]
            self._calls[index] += 1
        return delta

    def _logprobs(self, added: Added, offset: int) -> Json:
        """`offset` counts the characters of the choice that came before."""
        assert self.call.model and self.call.model.tokenizer
        positions = positions_of(self.call.model.tokenizer, added, opens_answer=not offset)
        if self._is_chat:
            return chat_logprobs(positions, ranked=bool(self._extras.ranked_tokens))
        return text_logprobs(positions, offset)

    def _usage(self) -> CompletionUsage:
        """A prompt counts once, however many choices it has."""
        prompt = sum(map(len, self.call.prompt_ids))
        firsts = [ending for index, ending in self.endings.items() if index % self.call.n == 0]
        cached = sum(ending.usage.cached_tokens for ending in firsts)
        return CompletionUsage(
            prompt_tokens=prompt,
            completion_tokens=self._tokens,
            total_tokens=prompt + self._tokens,
            prompt_tokens_details={"cached_tokens": cached},
        )


def _message(added: Added) -> AssistantMessage:
    message = AssistantMessage(role="assistant", content=added.text)
    if added.reasoning:
        # Clients look for it under vLLM's name or under DeepSeek's.
        message["reasoning"] = message["reasoning_content"] = added.reasoning
    if added.tool_calls:
        message["tool_calls"] = [dict(tool_call_of(call)) for call in added.tool_calls]
    return message


def _draft(draft: pb.Draft) -> Json:
    return {
        "offset": draft.offset,
        "steps": draft.steps,
        "token_ids": list(draft.token_ids),
        "pieces": list(draft.pieces),
        "masked": list(draft.masked),
    }
