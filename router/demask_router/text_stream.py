"""Decodes an answer token by token, as the continuation of its prompt."""

from collections.abc import Sequence

from demask_router.tokenizer import ModelTokenizer

LONGEST_CHARACTER = 4  # in bytes, and so in tokens


class TextStream:
    """The prompt's text and the pieces returned here add up to the decoding of all the tokens.

    Tokens are decoded after a few earlier ones, because SentencePiece drops the space that opens a
    text. The library's DecodeStream does that too, but it fails when a byte spoils a character.
    """

    def __init__(self, tokenizer: ModelTokenizer, prompt_ids: Sequence[int]) -> None:
        self._tokenizer = tokenizer
        self._context = _end_of_prompt(tokenizer, prompt_ids)
        self._pending: list[int] = []  # the tokens whose text may still change
        self._pending_characters = 0  # how many characters their fallback bytes have begun

    def offset_of(self, token_id: int) -> int:
        """Where the next token would start, in characters after the text returned so far."""
        if _continues_character(self._tokenizer.fallback_byte(token_id)):
            return max(0, self._pending_characters - 1)
        return self._pending_characters

    def step(self, token_id: int) -> str:
        """Returns the text that has become final with this token."""
        if not self._tokenizer.has_text(token_id):
            return ""
        self._pending.append(token_id)
        byte = self._tokenizer.fallback_byte(token_id)
        if byte is not None:
            # One bad byte turns a whole run of fallback bytes into U+FFFD, so the run must end.
            if not _continues_character(byte):
                self._pending_characters += 1
            return ""
        text = self.pending_text()
        if text.endswith("\ufffd"):  # the next token may complete the character
            return ""
        self._context, self._pending = self._pending, []
        self._pending_characters = 0
        return text

    def pending_text(self) -> str:
        """The text that is still to come if no token follows."""
        before = self._tokenizer.decode(self._context)
        after = self._tokenizer.decode(self._context + self._pending)
        if after.startswith(before):
            return after[len(before) :]
        # The answer's first bytes complete or spoil the prompt's last character, which must stay.
        return self._tokenizer.decode(self._pending)


def _continues_character(byte: int | None) -> bool:
    return byte is not None and byte & 0xC0 == 0x80


def _end_of_prompt(tokenizer: ModelTokenizer, prompt_ids: Sequence[int]) -> list[int]:
    """The last few tokens that have text, without cutting a run of fallback bytes."""
    backwards = []
    for token_id in filter(tokenizer.has_text, reversed(prompt_ids)):
        backwards.append(token_id)
        if len(backwards) >= LONGEST_CHARACTER and tokenizer.fallback_byte(token_id) is None:
            break
    return backwards[::-1]
