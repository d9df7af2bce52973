"""Log-probabilities in OpenAI's two forms.

Where the likeliest token is listed, it is the chosen one. The body's checks have made sure of that.
"""

from collections.abc import Sequence

from demask.v1 import inference_pb2 as pb
from demask_router.http.bodies import Json
from demask_router.tokenizer import ModelTokenizer


def token_pieces(
    tokenizer: ModelTokenizer, added: pb.Commit | pb.GenerateResponse, opens_answer: bool
) -> list[bytes]:
    pieces = [tokenizer.token_bytes(token_id) for token_id in added.token_ids]
    # After a prompt without text, SentencePiece drops the space that opens the answer.
    if opens_answer and _leading_spaces(b"".join(pieces)) > _leading_spaces(added.text.encode()):
        pieces[0] = pieces[0].removeprefix(b" ")
    return pieces


def chat_logprobs(pieces: list[bytes], logprobs: Sequence[float], ranked: bool) -> Json:
    content = []
    for piece, logprob in zip(pieces, logprobs, strict=True):
        entry = {"token": _as_text(piece), "logprob": logprob, "bytes": list(piece)}
        content.append({**entry, "top_logprobs": [entry] if ranked else []})
    return {"content": content}


def text_logprobs(pieces: list[bytes], logprobs: Sequence[float], offset: int) -> Json:
    tokens = [_as_text(piece) for piece in pieces]
    offsets = []
    for piece in pieces:
        offsets.append(offset)
        offset += sum(byte & 0xC0 != 0x80 for byte in piece)  # the characters that start in it
    return {
        "tokens": tokens,
        "token_logprobs": list(logprobs),
        "top_logprobs": [{token: value} for token, value in zip(tokens, logprobs, strict=True)],
        "text_offset": offsets,
    }


def _as_text(piece: bytes) -> str:
    return piece.decode(errors="backslashreplace")


def _leading_spaces(text: bytes) -> int:
    return len(text) - len(text.lstrip(b" "))
