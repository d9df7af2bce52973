"""From an answer's tokens to what its commits hold."""

import hashlib
from collections.abc import Sequence

from demask.v1 import inference_pb2 as pb
from demask.v1 import shard_pb2
from demask_router.detokenizer import Detokenizer
from demask_router.structure.form import Form
from demask_router.structure.parser import Parser, Parts
from demask_router.tokenizer import ModelTokenizer

CALL_ID_DIGITS = 24


class Reader:
    """Stop strings are found in the text as the model wrote it, and the parser gets what stays."""

    def __init__(
        self,
        request: pb.GenerateRequest,
        prepared: shard_pb2.ShardGenerateRequest,
        form: Form,
        tokenizer: ModelTokenizer | None,
    ) -> None:
        self.calls = 0
        self.reasoning_tokens = 0
        self._tokens = 0  # that have gone through the parser
        self._prepared = prepared
        self._parser = None
        if tokenizer and form.markers:
            tokenizer = tokenizer.showing(form.markers)
            self._parser = Parser(form)
        self._detokenizer = Detokenizer(
            tokenizer, list(request.stop), request.include_stop, prepared.prompt_ids
        )

    @property
    def stopped(self) -> bool:
        """Whether the answer has ended, whatever else the shard may write."""
        return self._detokenizer.stopped or bool(self._parser and self._parser.is_complete)

    @property
    def stop_string(self) -> str:
        return self._detokenizer.stop_string

    def push(self, token_ids: Sequence[int], last: bool) -> tuple[pb.Commit, int]:
        """Returns a commit without its tokens, and how many more tokens go with it."""
        if self._parser is None:
            text, count = self._detokenizer.push(token_ids, last)
            return pb.Commit(text=text), count

        # The tokens go one by one, because the answer may end with any that completes a call.
        pushes = [([token_id], False) for token_id in token_ids]
        if last:
            pushes.append(([], True))
        commit = pb.Commit()
        total = 0
        for tokens, is_last in pushes:
            text, count = self._detokenizer.push(tokens, is_last)
            total += count
            self._tokens += count
            self._add(commit, self._parser.feed(text, is_last or self._detokenizer.stopped))
            if self.stopped:
                break
        return commit, total

    def _add(self, commit: pb.Commit, parts: Parts) -> None:
        commit.text += parts.text
        if parts.reasoning:
            commit.reasoning += parts.reasoning
            self.reasoning_tokens = self._tokens
        for name, arguments in parts.calls:
            commit.tool_calls.add(id=self._next_call_id(), name=name, arguments=arguments)

    def _next_call_id(self) -> str:
        """Ids differ between turns, since prompts do, and a seed repeats them with its answer."""
        self.calls += 1
        source = (self._prepared.decoding.seed, self.calls, self._prepared.prompt_ids[:])
        return "call_" + hashlib.sha256(repr(source).encode()).hexdigest()[:CALL_ID_DIGITS]
