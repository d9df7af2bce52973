"""Text to ids and back, such that a user's text can never become a control token."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Iterable, Mapping, Sequence

from tokenizers import AddedToken, Tokenizer

from demask.errors import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_common.chat_template import ChatTemplate

# One text at a time gains nothing from the library's thread pool.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# These chats show which tokens a template uses.
PROBES = [("user",), ("system", "user", "assistant", "user")]
# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from
# U+0100 on.
PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
UNPRINTABLE = sorted(set(range(256)) - PRINTABLE)
BYTE_OF = {chr(byte): byte for byte in PRINTABLE}
BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(UNPRINTABLE)}


class ModelTokenizer:
    """Control tokens are those flagged special, the mask, the stop ids, and a chat's frame.

    The frame is made of added tokens. Spellings that must stay text are swapped for placeholders
    while the template runs and the real control tokens are found. They are then put back and
    encoded by a tokenizer that knows no control tokens.
    """

    def __init__(self, files: Mapping[str, bytes], model: pb.ModelInfo) -> None:
        self.backend = Tokenizer.from_buffer(files["tokenizer.json"])
        named_tokens = json.loads(files["tokenizer_config.json"])
        source = named_tokens.pop("chat_template")
        self._template = ChatTemplate(source, named_tokens) if source is not None else None

        added = self.backend.get_added_tokens_decoder()
        mask_ids = [model.mask_id] if model.HasField("mask_id") else []
        frame = self._chat_frame()
        self._hidden: set[int] = set()  # An answer's text never shows these control tokens.
        self._control_ids: dict[str, int] = {}
        for token_id, token in added.items():
            is_hidden = token.special or token_id in mask_ids or token_id in model.stop_token_ids
            frames_a_chat = token.content.strip() and token.content in frame
            if is_hidden:
                self._hidden.add(token_id)
            if is_hidden or frames_a_chat:
                self._control_ids[token.content] = token_id
        self._any_control = _one_of(self._control_ids)
        self._mask = _one_of(added[i].content for i in mask_ids if i in added)

        self._fallback_bytes = _fallback_bytes(self.backend)

        self._literal = Tokenizer.from_buffer(files["tokenizer.json"])
        self._literal.add_special_tokens(
            [AddedToken(spelling, normalized=False) for spelling in self._control_ids]
        )
        self._literal.encode_special_tokens = True
        # The fence goes around a placeholder, and no caller can know it.
        self._fence = f"\ue000{secrets.randbits(96)}\ue001"

    def encode_text(self, text: str) -> list[int]:
        """In raw text, spellings are control tokens, except the mask's."""
        return self._encode(self._protect(text, self._mask))

    def encode_chat(self, messages: Iterable[pb.Message]) -> list[int]:
        assert self._template
        turns = []
        for message in messages:
            content = self._protect(message.content, self._any_control)
            turns.append({"role": message.role, "content": content})
        return self._encode(self._template.render(turns))

    def textless_ids(self, spellings: Iterable[str]) -> list[int]:
        """The ids of those spellings that are tokens which an answer's text never shows."""
        return [
            self._control_ids[text]
            for text in spellings
            if self._control_ids.get(text) in self._hidden
        ]

    def has_text(self, token_id: int) -> bool:
        """Special tokens have none, and nor have ids past the tokenizer's end."""
        return token_id not in self._hidden and self.backend.id_to_token(token_id) is not None

    def decode(self, token_ids: Sequence[int], keep_control_tokens: bool = False) -> str:
        shown = [
            token_id
            for token_id in token_ids
            if keep_control_tokens or token_id not in self._hidden
        ]
        text: str = self.backend.decode(shown, skip_special_tokens=False)
        return text

    def fallback_byte(self, token_id: int) -> int | None:
        """The byte that a SentencePiece token such as <0xE4> stands for. Others have none."""
        return self._fallback_bytes.get(token_id)

    def token_bytes(self, token_id: int) -> bytes:
        """Returns the bytes that a token adds to a text, even if they are part of a character."""
        if not self.has_text(token_id):
            return b""
        if (byte := self.fallback_byte(token_id)) is not None:
            return bytes([byte])
        alone = self.decode([token_id])
        spelling = self.backend.id_to_token(token_id) or ""
        if "\ufffd" in alone and all(character in BYTE_OF for character in spelling):
            return bytes(BYTE_OF[character] for character in spelling)
        # SentencePiece drops the space that opens a text, so only a second copy shows it.
        return self.decode([token_id, token_id])[len(alone) :].encode()

    def _chat_frame(self) -> str:
        if self._template is None:
            return ""
        frame = ""
        for roles in PROBES:
            with contextlib.suppress(DemaskError):  # some templates refuse a system turn
                turns = [{"role": role, "content": ""} for role in roles]
                frame += self._template.render(turns)
        return frame

    def _protect(self, text: str, spellings: re.Pattern[str]) -> str:
        return spellings.sub(
            lambda match: f"{self._fence}{self._control_ids[match[0]]}{self._fence}", text
        )

    def _encode(self, text: str) -> list[int]:
        if self._fence not in text:
            return _ids(self.backend, text)
        token_ids = []
        # The pieces alternate between plain text and the spelling of a control token.
        for index, piece in enumerate(self._any_control.split(text)):
            if index % 2:
                token_ids.append(self._control_ids[piece])
            else:
                token_ids += _ids(self._literal, self._restore(piece))
        return token_ids

    def _restore(self, text: str) -> str:
        parts = text.split(self._fence)
        parts[1::2] = [self.backend.id_to_token(int(token_id)) or "" for token_id in parts[1::2]]
        return "".join(parts)


def _fallback_bytes(tokenizer: Tokenizer) -> dict[int, int]:
    bytes_by_id = {}
    for byte in range(256):
        spelling = f"<0x{byte:02X}>"
        token_id = tokenizer.token_to_id(spelling)
        if token_id is not None and tokenizer.decode([token_id]) != spelling:
            bytes_by_id[token_id] = byte
    return bytes_by_id


def _one_of(spellings: Iterable[str]) -> re.Pattern[str]:
    alternatives = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True)))
    matches_nothing = "(?!)"
    return re.compile(f"({alternatives or matches_nothing})")


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    # This call releases the GIL.
    encodings = tokenizer.encode_batch_fast([text], add_special_tokens=False)
    token_ids: list[int] = encodings[0].ids
    return token_ids
