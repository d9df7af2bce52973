"""The demo model's byte-level BPE tokenizer."""

import itertools
import json
import re
from collections import Counter
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from demo import tasks
from demo.lessons import lessons
from demo.template import CALL_MARKERS, CHAT_TEMPLATE, render_prompt

END_OF_TEXT = "<|endoftext|>"
END_OF_TURN = "<|role_end|>"
MASK = "<|mask|>"
SPECIAL_TOKENS = (END_OF_TEXT, MASK, END_OF_TURN, "<role>", "</role>")  # These take the first ids.
END_OF_TEXT_ID = SPECIAL_TOKENS.index(END_OF_TEXT)
MASK_ID = SPECIAL_TOKENS.index(MASK)
_MARKER = re.compile("|".join(map(re.escape, (*SPECIAL_TOKENS, *CALL_MARKERS))))

# Text is cut into these pieces, and BPE runs until each piece of the tasks is one token. Names and
# numbers take no leading space, so they are the same token in a prompt and in its answer.
_PIECES = (
    r"\p{Lu}\p{L}*",
    r" ?\p{Ll}+",
    r"\p{N}{1,2}",
    r" [-+=] ",  # "1 + 2" is then as long as "1+2"
    r" ?[^\s\p{L}\p{N}]+",
    r"\s+",
)


def build_tokenizer(vocab_size: int) -> Tokenizer:
    """A tokenizer of at most `vocab_size` tokens, fitted to the three tasks."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex("|".join(_PIECES)), behavior="isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    texts = ["SYSTEM", "HUMAN", "ASSISTANT"]
    for example in itertools.islice(tasks.training(seed=0), 3000):
        texts += [example.prompt, example.answer]
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


def with_lesson_words(tokenizer: Tokenizer, vocab_size: int) -> Tokenizer:
    """Adds the markers of a call, and the commonest pieces of all lessons as whole tokens.

    They come after the tasks' tokens, whose ids callers may have stored.
    """
    description = json.loads(tokenizer.to_str())
    vocabulary = description["model"]["vocab"]
    for marker in CALL_MARKERS:
        vocabulary[marker] = len(vocabulary)

    counts = Counter[str]()
    for lesson in itertools.islice(lessons(seed=0), 20_000):
        text = render_prompt(lesson.messages, lesson.tools) + lesson.reply
        for between in _MARKER.split(text):
            counts.update(piece for piece, _ in tokenizer.pre_tokenizer.pre_tokenize_str(between))
    new_pieces = [piece for piece, _ in counts.most_common() if piece not in vocabulary]
    for piece in new_pieces[: vocab_size - len(vocabulary)]:
        vocabulary[piece] = len(vocabulary)

    # With this, a piece that is in the vocabulary needs no merges that lead to it.
    description["model"]["ignore_merges"] = True
    extended = Tokenizer.from_str(json.dumps(description))
    extended.add_tokens(list(CALL_MARKERS))
    return extended


def save_tokenizer(tokenizer: Tokenizer, directory: Path) -> None:
    """Write `tokenizer.json` and `tokenizer_config.json`."""
    config = {
        "chat_template": CHAT_TEMPLATE,
        "clean_up_tokenization_spaces": False,
        "eos_token": END_OF_TEXT,
        "mask_token": MASK,
        "pad_token": END_OF_TEXT,
        "tokenizer_class": "PreTrainedTokenizerFast",
    }
    (directory / "tokenizer.json").write_text(tokenizer.to_str() + "\n", encoding="utf-8")
    (directory / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")
