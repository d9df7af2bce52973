"""The vocabulary as llguidance sees it. Routers check grammars with it, and shards run them."""

from collections.abc import Sequence

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

SPECIAL_PREFIX = b"\xff"  # No UTF-8 text holds this byte.


class GrammarTokenizer:
    def __init__(self, tokenizer_json: bytes, stop_ids: Sequence[int], vocab_size: int) -> None:
        """This takes seconds for a large vocabulary. `vocab_size` is the model's.

        Raises ValueError unless the tokenizer is byte-level or has byte fallback.
        """
        self.stop_ids = list(stop_ids)
        self.vocab_size = vocab_size
        plain = LLTokenizer(tokenizer_json.decode(), eos_token=0, slices=[])
        vocabulary = _Vocabulary(plain, self.stop_ids[0], vocab_size)
        self._tokenizer = LLTokenizer(TokenizerWrapper(vocabulary), eos_token=self.stop_ids)

    def compile(self, grammar: str) -> LLMatcher:
        """It never raises: the matcher of a bad grammar says `is_error`."""
        # Verbose errors would quote the answer.
        limits = LLParserLimits(verbose_errors=False)
        return LLMatcher(self._tokenizer, grammar, log_level=0, limits=limits)

    def is_special(self, token_id: int) -> bool:
        """Whether a grammar must name this token by its id, because no text matches it."""
        return self._tokenizer.is_special_token(token_id)


class _Vocabulary:
    """It tokenizes the text that a grammar forces, and keeps every byte of it.

    The checkpoint's own pipeline would normalise that text, or find a control token's spelling in
    it, and the matcher would then reject the very tokens that it forced.
    """

    bos_token_id = None

    def __init__(self, plain: LLTokenizer, stop_id: int, vocab_size: int) -> None:
        self._plain = plain
        self.eos_token_id = stop_id
        self.tokens: list[bytes] = []
        # A model may have more ids than its tokenizer, or fewer. No text matches the extra ones.
        for token_id in range(max(vocab_size, plain.vocab_size)):
            spelling = plain.decode_bytes([token_id]) if token_id < plain.vocab_size else b""
            if not spelling or token_id >= vocab_size:
                spelling = SPECIAL_PREFIX + f"<[{token_id}]>".encode()
            elif plain.is_special_token(token_id):
                spelling = SPECIAL_PREFIX + spelling
            self.tokens.append(spelling)

    def __call__(self, text: bytes) -> list[int]:
        token_ids = self._plain.tokenize_bytes(text)
        if b"".join(self.tokens[token_id] for token_id in token_ids) == text:
            return token_ids
        return self._plain.greedy_tokenize(text.decode())
