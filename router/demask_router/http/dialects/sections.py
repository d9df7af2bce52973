"""For the dialects whose one answer is a list of sections: reasoning, text and then each call."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Literal

from demask.v1 import inference_pb2 as pb
from demask_router.call import Call
from demask_router.http.dialects.dialect import Work, Writer
from demask_router.http.event_stream import ServerEvent

Kind = Literal["reasoning", "text"]  # They are fields of a commit.
KINDS: tuple[Kind, ...] = ("reasoning", "text")


class SectionWriter(Writer):
    """Calls wait for the answer's end, so a stream has the same sections as a whole reply."""

    def __init__(self, call: Call, with_token_ids: bool) -> None:
        super().__init__(call)
        self.section = -1  # the index of the open one
        self._open_kind: Kind | None = None
        self._with_token_ids = with_token_ids

    def relay(self, index: int, event: pb.GenerateStreamResponse) -> Iterator[ServerEvent]:
        for kind in KINDS:
            if text := getattr(event.commit, kind):
                if kind != self._open_kind:
                    yield from self._close_section()
                    self.section += 1
                    self._open_kind = kind
                    yield from self.section_begins(kind)
                yield self.section_grows(kind, text)
        if event.HasField("ending"):
            yield from self._close_section()
            for call in self.answer().tool_calls:
                self.section += 1
                yield from self.call_section(call)

    def texts(self) -> list[tuple[Kind, str]]:
        """The sections before the calls."""
        answer = self.answer()
        return [(kind, text) for kind in KINDS if (text := getattr(answer, kind))]

    def work(self) -> Work:
        ending = self.endings[0]
        work = Work(
            steps=ending.stats.steps, seed=ending.seed, weights_version=ending.weights_version
        )
        if self._with_token_ids:
            work["token_ids"] = list(self.answer().token_ids)
            work["prompt_token_ids"] = list(self.call.prompt_ids[0])
        return work

    def _close_section(self) -> Iterator[ServerEvent]:
        if self._open_kind:
            yield from self.section_ends(self._open_kind, getattr(self.answer(), self._open_kind))

    @abstractmethod
    def section_begins(self, kind: Kind) -> Iterator[ServerEvent]: ...

    @abstractmethod
    def section_grows(self, kind: Kind, text: str) -> ServerEvent: ...

    @abstractmethod
    def section_ends(self, kind: Kind, whole_text: str) -> Iterator[ServerEvent]: ...

    @abstractmethod
    def call_section(self, call: pb.ToolCall) -> Iterator[ServerEvent]: ...
