"""Turns the progress messages of a request's shards into the events that the caller sees."""

from collections.abc import Iterator, Sequence
from copy import copy

from demask.errors import DemaskError
from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask_common.checks import settings_among
from demask_common.settings import PENALTIES
from demask_router.model import Model
from demask_router.shard import Shard
from demask_router.structure.form import Form
from demask_router.structure.reader import Reader


def join_commits(commits: Sequence[pb.Commit]) -> pb.GenerateResponse:
    """Whole replies are made of a stream's commits, so that the two cannot differ."""
    reply = pb.GenerateResponse(
        text="".join(commit.text for commit in commits),
        reasoning="".join(commit.reasoning for commit in commits),
    )
    for commit in commits:
        reply.token_ids.extend(commit.token_ids)
        reply.logprobs.extend(commit.logprobs)
        reply.fixed_at.extend(commit.fixed_at)
        reply.top_logprobs.extend(commit.top_logprobs)
        reply.tool_calls.extend(commit.tool_calls)
    return reply


class Answer:
    """Committed tokens are all the state that a request has, so any shard can go on from them."""

    def __init__(
        self,
        request: pb.GenerateRequest,
        prepared: shard_pb2.ShardGenerateRequest,
        form: Form,
        model: Model,
        model_name: str,
    ) -> None:
        self.finish_reason = pb.FINISH_REASON_UNSPECIFIED
        self.sent = 0  # This can lag, because tokens that may begin a stop string are held back.
        self._prepared = prepared
        self._model = model
        self._model_name = model_name
        self._shard_address = ""
        self._shard_info = model.info
        self._include_stop = request.include_stop
        self._stop_ids = frozenset(prepared.stop_token_ids)
        self._form = form
        self._reader = Reader(request, prepared, form, model.tokenizer)
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._fixed_at: list[int] = []
        self._top_logprobs: list[pb.TopLogprobs] = []
        self._reached_stop_id = False
        self._tail_ids: list[int] = []  # They follow `_token_ids`, and are no part of the answer.
        self.cached_tokens = 0
        self._earlier_stats = pb.Stats()  # on shards that have failed
        self._stats = pb.Stats()  # on the current shard, up to its last commit

    @property
    def prompt_tokens(self) -> int:
        return len(self._prepared.prompt_ids)

    def begin_on(self, shard: Shard) -> None:
        """Notes what the shard is now, since another may take its address before the ending."""
        self._shard_address = shard.address
        self._shard_info = shard.info

    def events(
        self, progress: shard_pb2.ShardGenerateResponse
    ) -> Iterator[pb.GenerateStreamResponse]:
        token_ids = list(progress.token_ids)
        if token_ids or progress.finish_reason:
            self._stats = progress.stats
        else:
            # Steps since the last commit are taken again after a failover, but a preemption is not.
            self._stats.preemptions = max(self._stats.preemptions, progress.stats.preemptions)
        if not self._token_ids:
            self.cached_tokens = progress.stats.cached_tokens
        if token_ids and token_ids[-1] in self._stop_ids:
            self._reached_stop_id = True
            if not self._include_stop:
                self._tail_ids.append(token_ids.pop())
        self._tail_ids += progress.tail.token_ids
        self._token_ids += token_ids
        if self._prepared.logprobs:
            self._logprobs += [*progress.logprobs, *progress.tail.logprobs]
            self._top_logprobs += progress.top_logprobs
            fixed_at = [*progress.fixed_at, *progress.tail.fixed_at]
            self._fixed_at += [self._earlier_stats.steps + step for step in fixed_at]

        commit, count = self._reader.push(token_ids, last=bool(progress.finish_reason))
        self.finish_reason = progress.finish_reason
        if self._reader.stopped:
            self.finish_reason = pb.FINISH_REASON_STOP
        if self.finish_reason == pb.FINISH_REASON_STOP and self._reader.calls:
            self.finish_reason = pb.FINISH_REASON_TOOL_CALLS
        if count or commit.ListFields():
            new = slice(self.sent, self.sent + count)
            self.sent += count
            commit.token_ids.extend(self._token_ids[new])
            commit.logprobs.extend(self._logprobs[new])
            commit.fixed_at.extend(self._fixed_at[new])
            commit.top_logprobs.extend(self._top_logprobs[new])
            yield pb.GenerateStreamResponse(commit=commit)
        if progress.draft_ids and not self.finish_reason:
            held_back = self._token_ids[self.sent :]
            steps = self._earlier_stats.steps + progress.stats.steps
            yield pb.GenerateStreamResponse(
                draft=self._draft([*held_back, *progress.draft_ids], steps)
            )

    def interrupt(self) -> Iterator[pb.GenerateStreamResponse]:
        """The current shard has gone.

        If it was only decoding on past a stop id, the answer is complete.
        """
        self._earlier_stats = self._total_stats()
        self._stats = pb.Stats()
        if self._reached_stop_id:
            yield from self.events(
                shard_pb2.ShardGenerateResponse(finish_reason=pb.FINISH_REASON_STOP)
            )

    def remainder(self) -> shard_pb2.ShardGenerateRequest:
        """The request for all that is not committed yet."""
        request = copy(self._prepared)
        request.prompt_ids.extend(self._token_ids)
        request.max_tokens -= len(self._token_ids)
        has_penalty = bool(settings_among(request.decoding, PENALTIES))
        # An older shard refuses answer_tokens, so it is sent only when it is needed.
        has_reserved_ids = bool(self._model.info.reserved_token_ids)  # An answer may hold them.
        if request.grammar or request.infill_ids or has_penalty or has_reserved_ids:
            request.answer_tokens = len(self._token_ids)
        return request

    def grammar_error(self, error: DemaskError) -> DemaskError:
        """A shard knows only the grammar, and not the caller's field that it was made from."""
        field = self._form.field
        return DemaskError(error.code, f"{field}: {error.message}", error.reason, field)

    def ending(self, failovers: int) -> pb.Ending:
        return pb.Ending(
            finish_reason=self.finish_reason,
            usage=pb.Usage(
                prompt_tokens=self.prompt_tokens,
                completion_tokens=self.sent,
                cached_tokens=self.cached_tokens,
                reasoning_tokens=self._reader.reasoning_tokens,
            ),
            stats=self._total_stats(),
            seed=self._prepared.decoding.seed,
            request_id=self._prepared.request_id,
            shard=self._shard_address,
            failovers=failovers,
            model=self._model_name,
            dtype=self._shard_info.dtype,
            quantization=self._shard_info.quantization,
            revision=self._shard_info.revision,
            weights_version=self._shard_info.weights_version,
            stop_string=self._reader.stop_string,
            tail=self._tail() if self._prepared.return_tail else None,
        )

    def _tail(self) -> pb.Tail:
        """It also holds the tokens that a stop string has cut off."""
        rest = slice(self.sent, None)
        token_ids = self._token_ids[rest] + self._tail_ids
        return pb.Tail(
            token_ids=token_ids, logprobs=self._logprobs[rest], fixed_at=self._fixed_at[rest]
        )

    def _total_stats(self) -> pb.Stats:
        earlier, current = self._earlier_stats, self._stats
        total = pb.Stats()
        for name in total.DESCRIPTOR.fields_by_name:
            setattr(total, name, getattr(earlier, name) + getattr(current, name))
        if earlier.steps:
            # This field is a mean over steps, so the two parts are weighted.
            earlier_touched = earlier.experts_touched * earlier.steps
            current_touched = current.experts_touched * current.steps
            total.experts_touched = (earlier_touched + current_touched) / total.steps
        return total

    def _draft(self, token_ids: list[int], steps: int) -> pb.Draft:
        info = self._model.info
        mask_id = info.mask_id if info.HasField("mask_id") else None
        return pb.Draft(
            offset=self.sent,
            steps=steps,
            token_ids=token_ids,
            pieces=[self._text_of(token_id) for token_id in token_ids],
            masked=[token_id == mask_id for token_id in token_ids],
        )

    def _text_of(self, token_id: int) -> str:
        """The text of a token on its own, without any part of a character."""
        if self._model.tokenizer is None:
            return ""
        return self._model.tokenizer.token_bytes(token_id).decode(errors="ignore")
