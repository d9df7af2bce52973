"""From our events to the JSON of a completion."""

import time
from typing import Any

from demask.replies import FINISH_REASONS
from demask.v1 import inference_pb2 as pb
from demask_router.call import Call
from demask_router.http.calls import Body
from demask_router.tokenizer import ModelTokenizer

Json = dict[str, Any]


class Completion:
    """Takes the events of all of a call's choices, in any interleaving."""

    def __init__(self, body: Body, call: Call, tokenizer: ModelTokenizer) -> None:
        """The call must have begun, so that its model is settled."""
        assert call.model
        self._body = body
        self._tokenizer = tokenizer
        self._header = {
            "id": call.id,
            "created": int(time.time()),
            "model": call.model_name,
            "system_fingerprint": call.model.fingerprint[:16],
        }
        self._commits: list[list[pb.Commit]] = [[] for _ in range(call.choices)]
        self._lengths = [0] * call.choices  # of the text so far
        self._endings: dict[int, pb.Ending] = {}

    def add(self, index: int, event: pb.GenerateStreamResponse) -> None:
        if event.HasField("ending"):
            self._endings[index] = event.ending
            self._header["dtype"] = event.ending.dtype
            self._header["quantization"] = event.ending.quantization
            self._header["revision"] = event.ending.revision
        else:
            self._commits[index].append(event.commit)
            self._lengths[index] += len(event.commit.text)

    def whole(self) -> Json:
        choices = [
            self._choice(index, commits, offset=0, chat_key="message")
            for index, commits in enumerate(self._commits)
        ]
        kind = "chat.completion" if self._body.chat else "text_completion"
        return {**self._header, "object": kind, "choices": choices, "usage": self._usage()}

    def opening_chunks(self) -> list[Json]:
        """Introduces several choices in index order, with an empty chunk each.

        OpenAI's client lists choices in the order in which they first appear, and then looks them
        up by index.
        """
        count = len(self._commits)
        if count == 1:
            return []
        empty = pb.GenerateStreamResponse(commit=pb.Commit())
        return [self.chunk(index, empty) for index in range(count)]

    def chunk(self, index: int, event: pb.GenerateStreamResponse) -> Json:
        """Adds the event, and returns what a stream says of it."""
        is_first = not self._commits[index]
        offset = self._lengths[index]
        self.add(index, event)
        choice = self._choice(index, [event.commit], offset=offset, chat_key="delta")
        if self._body.chat and not is_first:
            del choice["delta"]["role"]
        return self._chunk_of([choice], None)

    def usage_chunk(self) -> Json:
        return self._chunk_of([], self._usage())

    def _chunk_of(self, choices: list[Json], usage: Json | None) -> Json:
        kind = "chat.completion.chunk" if self._body.chat else "text_completion"
        chunk: Json = {**self._header, "object": kind, "choices": choices}
        if self._body.stream_usage:
            chunk["usage"] = usage
        return chunk

    def _choice(self, index: int, commits: list[pb.Commit], *, offset: int, chat_key: str) -> Json:
        text = "".join(commit.text for commit in commits)
        choice: Json = {"index": index}
        if self._body.chat:
            choice[chat_key] = {"role": "assistant", "content": text}
        else:
            choice["text"] = text
        wants_logprobs = self._body.top_logprobs is not None
        choice["logprobs"] = self._logprobs(commits, offset) if wants_logprobs else None
        ending = self._endings.get(index)
        choice["finish_reason"] = FINISH_REASONS[ending.finish_reason] if ending else None
        return choice

    def _logprobs(self, commits: list[pb.Commit], offset: int) -> Json:
        """Where the likeliest token is asked for, it is the chosen one.

        `read_body` has made sure of that.
        """
        pieces = [
            self._tokenizer.token_bytes(token_id)
            for commit in commits
            for token_id in commit.token_ids
        ]
        if pieces and not offset:
            # After a prompt without text, SentencePiece drops the space that opens the answer.
            text = "".join(commit.text for commit in commits).encode()
            if _leading_spaces(b"".join(pieces)) > _leading_spaces(text):
                pieces[0] = pieces[0].removeprefix(b" ")
        tokens = [piece.decode(errors="backslashreplace") for piece in pieces]
        logprobs = [logprob for commit in commits for logprob in commit.logprobs]
        if self._body.chat:
            content = []
            for token, logprob, piece in zip(tokens, logprobs, pieces, strict=True):
                entry = {"token": token, "logprob": logprob, "bytes": list(piece)}
                likeliest = [entry] if self._body.top_logprobs else []
                content.append({**entry, "top_logprobs": likeliest})
            return {"content": content}
        offsets = []
        for piece in pieces:
            offsets.append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in piece)  # the characters that start in it
        top = [{token: logprob} for token, logprob in zip(tokens, logprobs, strict=True)]
        return {
            "tokens": tokens,
            "token_logprobs": logprobs,
            "top_logprobs": top,
            "text_offset": offsets,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        usages = [self._endings[index].usage for index in range(len(self._commits))]
        firsts = usages[:: self._body.n]
        prompt = sum(usage.prompt_tokens for usage in firsts)
        cached = sum(usage.cached_tokens for usage in firsts)
        completion = sum(usage.completion_tokens for usage in usages)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        }


def _leading_spaces(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))
