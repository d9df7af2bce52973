"""The demo model's byte-level BPE tokenizer and chat template."""

import itertools
import json
from pathlib import Path

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from demo import tasks

END_OF_TEXT = "<|endoftext|>"
END_OF_TURN = "<|role_end|>"
MASK = "<|mask|>"
SPECIAL_TOKENS = (END_OF_TEXT, MASK, END_OF_TURN, "<role>", "</role>")  # These take the first ids.
END_OF_TEXT_ID = SPECIAL_TOKENS.index(END_OF_TEXT)
MASK_ID = SPECIAL_TOKENS.index(MASK)

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "<role>{{ 'HUMAN' if message['role'] == 'user' else message['role'] | upper }}</role>"
    "{{ message['content'] }}<|role_end|>"
    "{% endfor %}"
    "{% if add_generation_prompt %}<role>ASSISTANT</role>{% endif %}"
)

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


def chat_prompt(message: str) -> str:
    """What `CHAT_TEMPLATE` renders for one user message."""
    return f"<role>HUMAN</role>{message}{END_OF_TURN}<role>ASSISTANT</role>"


def build_tokenizer(vocab_size: int) -> Tokenizer:
    """A tokenizer of at most `vocab_size` tokens, fitted to the training examples."""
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
