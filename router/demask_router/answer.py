"""Turns a shard's progress into the events that the caller sees."""

from collections.abc import Iterator

from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask_router.detokenizer import Detokenizer
from demask_router.model import Model


class Answer:
    def __init__(self, request: pb.GenerateRequest, prepared: shard_pb2.ShardGenerateRequest, model: Model) -> None:
        self.ending: pb.Ending | None = None
        self._prepared, self._model = prepared, model
        self._dropped_ids = frozenset(() if request.include_stop else prepared.stop_token_ids)
        self._detokenizer = Detokenizer(model.tokenizer, list(request.stop), request.include_stop)
        self._token_ids: list[int] = []
        self._logprobs: list[float] = []
        self._fixed_at: list[int] = []
        self._sent = 0  # tokens that may begin a stop string are held back

    def events(self, progress: shard_pb2.ShardGenerateResponse) -> Iterator[pb.GenerateStreamResponse]:
        token_ids = list(progress.token_ids)
        if token_ids and token_ids[-1] in self._dropped_ids:
            token_ids.pop()
        self._token_ids += token_ids
        self._logprobs += progress.logprobs
        self._fixed_at += progress.fixed_at
        text, count = self._detokenizer.push(token_ids, last=bool(progress.finish_reason))
        if text or count:
            new = slice(self._sent, self._sent + count)
            commit = pb.Commit(
                text=text, token_ids=self._token_ids[new], logprobs=self._logprobs[new], fixed_at=self._fixed_at[new]
            )
            self._sent += count
            yield pb.GenerateStreamResponse(commit=commit)

        if finish_reason := pb.FINISH_REASON_STOP if self._detokenizer.stopped else progress.finish_reason:
            self.ending = pb.Ending(
                finish_reason=finish_reason,
                usage=pb.Usage(prompt_tokens=len(self._prepared.prompt_ids), completion_tokens=self._sent),
                stats=progress.stats,
                seed=self._prepared.decoding.seed,
                request_id=self._prepared.request_id,
            )
            yield pb.GenerateStreamResponse(ending=self.ending)
        elif progress.draft_ids:
            yield pb.GenerateStreamResponse(draft=self._draft([*self._token_ids[self._sent :], *progress.draft_ids]))

    def _draft(self, token_ids: list[int]) -> pb.Draft:
        info, tokenizer = self._model.info, self._model.tokenizer
        return pb.Draft(
            offset=self._sent,
            token_ids=token_ids,
            pieces=[tokenizer.decode([i]).replace("\ufffd", "") if tokenizer else "" for i in token_ids],
            masked=[info.HasField("mask_id") and token_id == info.mask_id for token_id in token_ids],
        )
