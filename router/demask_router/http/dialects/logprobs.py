"""Log-probabilities in OpenAI's two forms."""

from collections.abc import Sequence
from typing import NamedTuple

from demask.v1 import inference_pb2 as pb
from demask_router.http.bodies import Json
from demask_router.tokenizer import ModelTokenizer


class Token(NamedTuple):
    piece: bytes
    logprob: float


class Position(NamedTuple):
    chosen: Token
    likeliest: list[Token]


def positions_of(
    tokenizer: ModelTokenizer, added: pb.Commit | pb.GenerateResponse, opens_answer: bool
) -> list[Position]:
    """If the shard has ranked no tokens, the chosen one stands for the likeliest."""
    pieces = [tokenizer.token_bytes(token_id) for token_id in added.token_ids]
    # After a prompt without text, SentencePiece drops the space that opens the answer.
    if opens_answer and _leading_spaces(b"".join(pieces)) > _leading_spaces(added.text.encode()):
        pieces[0] = pieces[0].removeprefix(b" ")
    chosen = [Token(*pair) for pair in zip(pieces, added.logprobs, strict=True)]
    if not added.top_logprobs:
        return [Position(token, [token]) for token in chosen]
    positions = []
    for token, top in zip(chosen, added.top_logprobs, strict=True):
        ranked = zip(map(tokenizer.token_bytes, top.token_ids), top.logprobs, strict=True)
        positions.append(Position(token, [Token(*pair) for pair in ranked]))
    return positions


def chat_logprobs(positions: list[Position], ranked: bool) -> Json:
    content = []
    for chosen, likeliest in positions:
        top = [_chat_entry(token) for token in likeliest] if ranked else []
        content.append({**_chat_entry(chosen), "top_logprobs": top})
    return {"content": content}


def text_logprobs(positions: list[Position], offset: int) -> Json:
    """As at OpenAI, a position's `top_logprobs` always hold the chosen token."""
    offsets, tops = [], []
    for chosen, likeliest in positions:
        offsets.append(offset)
        # This counts the characters that start in the piece.
        offset += sum(byte & 0xC0 != 0x80 for byte in chosen.piece)
        tops.append({_as_text(token.piece): token.logprob for token in [*likeliest, chosen]})
    return {
        "tokens": [_as_text(chosen.piece) for chosen, _ in positions],
        "token_logprobs": [chosen.logprob for chosen, _ in positions],
        "top_logprobs": tops,
        "text_offset": offsets,
    }


def prompt_logprobs(
    tokenizer: ModelTokenizer, token_ids: Sequence[int], score: pb.ScoreResponse
) -> Json:
    """As `text_logprobs`, for a prompt of which `score` covers all tokens but the first."""

    def spelling(token_id: int) -> bytes:
        """Unlike an answer, a prompt shows its control tokens."""
        return tokenizer.token_bytes(token_id) or tokenizer.decode([token_id], True).encode()

    positions = [Position(Token(spelling(first), 0.0), []) for first in token_ids[:1]]
    tops = score.top_logprobs or [pb.TopLogprobs()] * len(score.token_ids)
    for token_id, logprob, top in zip(score.token_ids, score.token_logprobs, tops, strict=True):
        ranked = zip(map(spelling, top.token_ids), top.logprobs, strict=True)
        positions.append(Position(Token(spelling(token_id), logprob), [*map(Token._make, ranked)]))
    logprobs = text_logprobs(positions, offset=0)
    if positions:
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
    return logprobs


def _chat_entry(token: Token) -> Json:
    return {"token": _as_text(token.piece), "logprob": token.logprob, "bytes": list(token.piece)}


def _as_text(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _leading_spaces(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))
