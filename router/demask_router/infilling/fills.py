"""Cuts what a shard commits into the fills of the holes."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy

from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask_router.answer import Answer
from demask_router.model import Model
from demask_router.shard import Shard
from demask_router.structure.form import Form

CONTEXT_TOKENS = 16  # A fill's text depends on no more of the tokens before it.
Events = Iterator[pb.GenerateStreamResponse]


class Fills:
    """It stands in for an Answer. Its events are those of one fill after another, endings included.

    The shard writes the *span*: all positions from the first hole on. It gets no stop ids, because
    later holes see the whole of an earlier one.
    """

    def __init__(
        self,
        request: pb.GenerateRequest,
        prepared: shard_pb2.ShardGenerateRequest,
        holes: Sequence[range],
        model: Model,
        model_name: str,
    ) -> None:
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self._request = request
        self._prepared = prepared
        self._model = model
        self._holes = deque(holes)  # The first is being filled.
        self._token_ids = list(prepared.prompt_ids)  # all that are final
        self._failovers = 0
        self.prompt_tokens = len(prepared.prompt_ids) + prepared.max_tokens - sum(map(len, holes))

        span_request = copy(prepared)
        span_request.ClearField("stop_token_ids")
        self._span = Answer(pb.GenerateRequest(), span_request, Form(), model, model_name)
        self._fill: Answer | None = None

    @property
    def cached_tokens(self) -> int:
        return self._span.cached_tokens

    def begin_on(self, shard: Shard) -> None:
        self._span.begin_on(shard)

    def remainder(self) -> shard_pb2.ShardGenerateRequest:
        return self._span.remainder()

    def events(self, progress: shard_pb2.ShardGenerateResponse) -> Events:
        return self._split(self._span.events(progress))

    def interrupt(self) -> Events:
        self._failovers += 1
        return self._split(self._span.interrupt())

    def ending(self, failovers: int) -> pb.Ending:
        """That of the current fill, which in the end is the last."""
        assert self._fill
        own = self._fill.ending(failovers)
        ending = self._span.ending(failovers)
        ending.finish_reason = own.finish_reason
        ending.stop_string = own.stop_string
        ending.usage.prompt_tokens = self.prompt_tokens
        ending.usage.completion_tokens = own.usage.completion_tokens
        return ending

    def _split(self, span_events: Iterable[pb.GenerateStreamResponse]) -> Events:
        for event in span_events:
            start = len(self._token_ids)
            self._token_ids += event.commit.token_ids
            while not self.finish_reason and self._holes[0].start < len(self._token_ids):
                self._fill = self._fill or self._begin_fill()
                yield from self._fill.events(self._part_in_hole(event.commit, start))
                if not self._fill.finish_reason:
                    break
                if len(self._holes) == 1:
                    self.finish_reason = self._fill.finish_reason
                else:
                    yield pb.GenerateStreamResponse(ending=self.ending(self._failovers))
                    self._holes.popleft()
                    self._fill = None

    def _begin_fill(self) -> Answer:
        start = self._holes[0].start
        prepared = shard_pb2.ShardGenerateRequest(
            prompt_ids=self._token_ids[max(0, start - CONTEXT_TOKENS) : start],
            stop_token_ids=self._prepared.stop_token_ids,
            logprobs=self._prepared.logprobs,
        )
        return Answer(self._request, prepared, Form(), self._model, model_name="")

    def _part_in_hole(self, commit: pb.Commit, start: int) -> shard_pb2.ShardGenerateResponse:
        """What a shard would send if the hole were a request. The commit begins at `start`."""
        hole = self._holes[0]
        first, end = max(hole.start, start), min(hole.stop, len(self._token_ids))
        reason = pb.FINISH_REASON_LENGTH if end == hole.stop else pb.FINISH_REASON_UNSPECIFIED
        for position in range(first, end):
            if self._token_ids[position] in self._prepared.stop_token_ids:
                end, reason = position + 1, pb.FINISH_REASON_STOP
                break
        part = slice(first - start, end - start)
        return shard_pb2.ShardGenerateResponse(
            token_ids=commit.token_ids[part],
            logprobs=commit.logprobs[part],
            fixed_at=commit.fixed_at[part],
            top_logprobs=commit.top_logprobs[part],
            finish_reason=reason,
        )
