"""Text to ids and back, such that a user's text can never become a control token."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

from tokenizers import AddedToken, Tokenizer

from demask.errors import DemaskError
from demask.v1 import inference_pb2 as pb
from demask_common.chat_template import ChatTemplate
from demask_common.seals import Seals, one_of

# One text at a time gains nothing from the library's thread pool.
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

# These chats show which tokens frame a template's turns. A template may refuse some of them.
PROBES = [
    ("user",),
    ("user", "assistant", "user"),
    ("system", "user", "assistant", "user"),
    ("user", "assistant", "tool"),
]
# A model writes these itself, even if its template also puts them into every turn.
THINKING = ("<think>", "</think>")
# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from
# U+0100 on.
PRINTABLE = {*range(33, 127), *range(161, 173), *range(174, 256)}
UNPRINTABLE = sorted(set(range(256)) - PRINTABLE)
BYTE_OF = {chr(byte): byte for byte in PRINTABLE}
BYTE_OF |= {chr(256 + index): byte for index, byte in enumerate(UNPRINTABLE)}


class ModelTokenizer:
    """Control tokens are those flagged special, the mask, the stop ids, and a template's markers.

    The markers are the added tokens that the template can write or test for. In a chat, a spelling
    becomes a control token only if it is sealed, and a caller's text has no seals.
    """

    def __init__(self, files: Mapping[str, bytes], model: pb.ModelInfo) -> None:
        self.backend = Tokenizer.from_buffer(files["tokenizer.json"])
        named_tokens = json.loads(files["tokenizer_config.json"])
        source = named_tokens.pop("chat_template")
        literals = frame = ""
        if source is not None:
            unsealed = ChatTemplate(source, named_tokens)
            literals = "\0".join(unsealed.literals)
            frame = _chat_frame(unsealed)

        self.template_text = literals  # all that the template can write or test for
        added = self.backend.get_added_tokens_decoder()
        self._added_ids = {token.content: token_id for token_id, token in added.items()}
        mask_ids = [model.mask_id] if model.HasField("mask_id") else []
        self._hidden: set[int] = set()  # An answer's text never shows these control tokens.
        self._control_ids: dict[str, int] = {}
        assembled = []
        in_answers = []
        for token_id, token in added.items():
            spelling = token.content
            if token.special or token_id in mask_ids or token_id in model.stop_token_ids:
                self._hidden.add(token_id)
            elif _is_word(spelling) or not (spelling in literals or spelling in frame):
                continue
            elif spelling in THINKING or spelling not in frame:
                in_answers.append(spelling)
            self._control_ids[spelling] = token_id
            if spelling in frame and spelling not in literals:
                assembled.append(spelling)

        self._seals = Seals(self._control_ids, assembled)
        self.template = None if source is None else ChatTemplate(source, named_tokens, self._seals)
        self._sealed_ids = {self._seals.seal(text): i for text, i in self._control_ids.items()}
        self._any_sealed = one_of(self._sealed_ids)
        self._in_answers = one_of(in_answers)
        self._in_raw_text = one_of(
            spelling for spelling, i in self._control_ids.items() if i not in mask_ids
        )
        self._controls = {i: added[i] for i in self._control_ids.values()}
        self._literal = _LiteralTokenizer(files["tokenizer.json"], self._controls)
        self._fallback_bytes = _fallback_bytes(self.backend)

    def encode_text(self, text: str) -> list[int]:
        """In raw text, spellings are control tokens, except the mask's."""
        return self._encode(self._seals.seal_matches(self._in_raw_text, text))

    def encode_chat(self, messages: Iterable[Mapping[str, Any]], **options: Any) -> list[int]:
        """`options` are those of `ChatTemplate.render`."""
        assert self.template
        turns = []
        for message in messages:
            content = message["content"]
            if message["role"] == "assistant":
                # An earlier answer gets back the tokens that the model wrote, such as <tool_call>.
                content = self._seals.seal_matches(self._in_answers, content)
            turns.append({**message, "content": content})
        return self._encode(self.template.render(turns, **options))

    def added_ids(self, spellings: Iterable[str]) -> dict[str, int]:
        """The ids of those spellings that are added tokens."""
        return {text: self._added_ids[text] for text in spellings if text in self._added_ids}

    def showing(self, markers: Iterable[str]) -> "ModelTokenizer":
        """A view in which these markers have their text, even if they are special tokens."""
        view = copy(self)
        view._hidden = self._hidden - set(self.added_ids(markers).values())
        return view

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

    def _encode(self, text: str) -> list[int]:
        """The control tokens of the result are the sealed markers of `text`, and no others."""
        # The pieces alternate between plain text and a sealed marker.
        pieces = self._any_sealed.split(text)
        control_ids = [self._sealed_ids[marker] for marker in pieces[1::2]]
        token_ids = _ids(self.backend, self._seals.unseal(text))
        if [token_id for token_id in token_ids if token_id in self._controls] == control_ids:
            return token_ids
        return self._literal.encode([self._seals.unseal(x) for x in pieces[::2]], control_ids)


class _LiteralTokenizer:
    """Takes the spellings of control tokens for text, and knows the tokens by secret aliases.

    Encoding the text between control tokens piece by piece would be simpler. But SentencePiece
    would add a space to each piece, and no token could strip the white space beside it.
    """

    def __init__(self, description: bytes, controls: Mapping[int, AddedToken]) -> None:
        self._backend = Tokenizer.from_buffer(description)
        self._backend.add_special_tokens(
            [AddedToken(token.content, normalized=False) for token in controls.values()]
        )
        self._backend.encode_special_tokens = True
        secret = secrets.token_urlsafe(12)
        self._aliases = {token_id: f"\ue000{secret}{token_id}\ue001" for token_id in controls}
        self._backend.add_tokens(
            [
                AddedToken(
                    self._aliases[i], lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for i, token in controls.items()
            ]
        )
        self._real_ids = {self._backend.token_to_id(text): i for i, text in self._aliases.items()}

    def encode(self, texts: Sequence[str], control_ids: Sequence[int]) -> list[int]:
        """One control token goes between each two texts."""
        pieces = [texts[0]]
        for token_id, text in zip(control_ids, texts[1:], strict=True):
            pieces += [self._aliases[token_id], text]
        return [self._real_ids.get(i, i) for i in _ids(self._backend, "".join(pieces))]


def _chat_frame(template: ChatTemplate) -> str:
    frame = ""
    for roles in PROBES:
        with contextlib.suppress(DemaskError):
            frame += template.render([{"role": role, "content": ""} for role in roles])
    return frame


def _is_word(spelling: str) -> bool:
    """Vocabularies also add plain words and runs of white space, which any template may hold."""
    return all(character.isalnum() or character.isspace() for character in spelling)


def _fallback_bytes(tokenizer: Tokenizer) -> dict[int, int]:
    bytes_by_id = {}
    for byte in range(256):
        spelling = f"<0x{byte:02X}>"
        token_id = tokenizer.token_to_id(spelling)
        if token_id is not None and tokenizer.decode([token_id]) != spelling:
            bytes_by_id[token_id] = byte
    return bytes_by_id


def _ids(tokenizer: Tokenizer, text: str) -> list[int]:
    # This call releases the GIL.
    encodings = tokenizer.encode_batch_fast([text], add_special_tokens=False)
    token_ids: list[int] = encodings[0].ids
    return token_ids
