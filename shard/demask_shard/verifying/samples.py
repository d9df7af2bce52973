"""The prompts that are verified, as requests and as one step through the layers."""

import random
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from demask.v1 import inference_pb2 as pb
from demask_common.checks import resolve_decoding, room_for_answer, settings_of
from demask_common.errors import StartupError
from demask_common.settings import SAMPLING_SETTINGS
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.running.packing import HostInputs, pack_lanes
from demask_shard.scheduling.messages import Request
from demask_shard.step.pages import PAGE_SIZE, PageTable, pages_for
from demask_shard.step.segments import Segment, Visibility

MESSAGES = (
    "What is 17 + 8 - 5 + 19?",
    "Convert to JSON: Ada is 36 years old, lives in London and works as a programmer.",
    "Sort " + ", ".join(str(37 * index % 100) for index in range(1, 13)),
)
RANDOM_LENGTHS = (9, 40, 110)  # of the prompts for a model without a tokenizer
MOST_TOKENS = 2048  # in all prompts. The states of every layer are held at once.
LOGIT_ROWS = 8  # at the end of each text


class Sample(NamedTuple):
    """Texts that every reference can run, because they need no mask of their own."""

    texts: list[list[int]]
    is_causal: bool  # Otherwise every position sees its whole text.

    @property
    def slots(self) -> int:
        return sum(pages_for(len(text)) for text in self.texts) * PAGE_SIZE

    def inputs(self, lanes: int = 1) -> HostInputs:
        """Each attention group gets all the texts."""
        segments = []
        first_page = 0
        for text in self.texts:
            pages = array("i", range(first_page, first_page + pages_for(len(text))))
            visibility = Visibility(1 if self.is_causal else len(text))
            segments.append(Segment(0, np.array(text, np.int32), PageTable(pages), visibility))
            first_page += len(pages)
        return pack_lanes([segments] * lanes, sum(map(len, self.texts)))

    def logit_rows(self) -> list[int]:
        """The places, among all tokens, whose logits are compared."""
        rows: list[int] = []
        end = 0
        for text in self.texts:
            end += len(text)
            rows += range(end - min(LOGIT_ROWS, len(text)), end)
        return rows


def sample_prompts(
    messages: Sequence[str], vocabulary: Vocabulary, model: pb.ModelInfo
) -> list[list[int]]:
    reserved = {*model.reserved_token_ids, *([model.mask_id] if model.HasField("mask_id") else [])}
    if vocabulary.has_tokenizer:
        prompts = [vocabulary.encode(message) for message in messages or MESSAGES]
    elif messages:
        raise StartupError(f"--prompt needs a tokenizer, and {model.name} has none")
    else:
        allowed = sorted(set(range(model.vocab_size)) - reserved)
        prompts = [random.Random(length).choices(allowed, k=length) for length in RANDOM_LENGTHS]

    if not all(prompts) or any(reserved.intersection(prompt) for prompt in prompts):
        raise StartupError("a --prompt is empty, or holds the mask or another reserved token")
    if (tokens := sum(map(len, prompts))) > MOST_TOKENS:
        raise StartupError(f"the prompts have {tokens} tokens, and the limit is {MOST_TOKENS}")
    return prompts


def sample_of(prompts: list[list[int]], model: pb.ModelInfo) -> Sample:
    """A masked model's texts go on with masks, to the end of a page."""
    if model.loop == "jacobi" or not model.HasField("mask_id"):
        return Sample(prompts, is_causal=True)
    texts = [each + [model.mask_id] * (PAGE_SIZE - len(each) % PAGE_SIZE) for each in prompts]
    return Sample(texts, is_causal=False)


def requests_for(prompts: list[list[int]], max_tokens: int, model: pb.ModelInfo) -> list[Request]:
    """They have the shard's settings, but none that draws tokens or changes the logits."""
    decoding = resolve_decoding(pb.Decoding(), model)
    for name in (*SAMPLING_SETTINGS, "temperature"):
        decoding.ClearField(name)  # type: ignore[arg-type]
    longest = max(map(len, prompts))
    if room_for_answer(longest, decoding, model) < max_tokens:
        raise StartupError(
            f"a prompt of {longest} tokens and --max-tokens {max_tokens} do not fit "
            f"the context of {model.context_length}"
        )
    settings = settings_of(decoding)
    stop_ids = frozenset(model.stop_token_ids)
    return [
        Request(key, prompt, max_tokens, settings, stop_ids, logprobs=True)
        for key, prompt in enumerate(prompts)
    ]
