"""The one declaration of each decoding setting.

The command's flags and the servers' range checks read it. `make protos` writes the Decoding
message, the client's typed keywords and the table in docs/decoding.md from it.
"""

from dataclasses import dataclass, field
from typing import TypeVar

from demask_common.options import Spec

T = TypeVar("T")

MAX_BLOCK_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
NO_CACHE = ("none", "")  # The second is dInfer's spelling.
CACHE_SETTINGS = ("prefix_look", "after_look", "warmup_steps")
INT32_MAX = 2**31 - 1
# Every rule and loop of the native engine takes these. Their defaults ask for nothing.
CUT_OFFS = ("top_k", "top_p", "min_p")
PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty", "min_tokens")
SAMPLING_SETTINGS = (*CUT_OFFS, *PENALTIES)


def setting(
    description: str,
    *,
    number: int,
    default: T,
    low: float | None = None,
    high: float | None = None,
    choices: tuple[str, ...] | None = None,
    default_in_docs: str | None = None,
) -> T:
    """Declares a setting.

    `number` is its field number in the Decoding message, and must never change.
    """
    metadata = {
        "spec": Spec(help=description, low=low, high=high, choices=choices),
        "number": number,
        "default_in_docs": default_in_docs,
    }
    return field(default=default, metadata=metadata)


@dataclass(frozen=True, kw_only=True)
class Settings:
    """How one request is decoded. Presets start from these defaults.

    Each rule and each loop names the settings that it reads.
    """

    temperature: float = setting(
        "0 is greedy. Above 0, candidates are drawn from softmax(logits / temperature). In the "
        "canvas loop it multiplies the schedule, and 0 means 1 with a default seed of 0.",
        number=1,
        default=0.0,
        low=0,
        high=100,
    )
    seed: int = setting(
        "Makes sampling repeatable. The router picks one when it is unset, and the reply holds it.",
        number=2,
        default=0,
        low=-(2**63),
        high=2**63 - 1,
        default_in_docs="Random",
    )
    block_length: int = setting(
        "How many positions are denoised together.",
        number=3,
        default=32,
        low=1,
        high=MAX_BLOCK_LENGTH,
    )
    rule: str = setting(
        "Which positions get a token at each step: threshold, credit, hierarchy, fixed, soft, "
        "joint, indel or scheduled. The model's description lists those that it can run.",
        number=4,
        default="threshold",
    )
    threshold: float = setting(
        "The confidence at which a position is unmasked. Lower is faster and less careful.",
        number=5,
        default=0.9,
        low=0,
        high=1,
    )
    steps: int = setting(
        "Fixed, scheduled and indel rules: the steps over which a block's masks are spread.",
        number=6,
        default=32,
        low=1,
        high=MAX_BLOCK_LENGTH,
    )
    early_stop: bool = setting(
        "Whether decoding ends with the block that holds a stop id. "
        "The answer is the same either way.",
        number=7,
        default=True,
    )
    low_threshold: float = setting(
        "Hierarchy rule: the confidence that the best of a run of masks must pass.",
        number=8,
        default=0.6,
        low=0,
        high=1,
    )
    edit_threshold: float = setting(
        "Joint and indel rules: the confidence above which a written token is replaced.",
        number=9,
        default=0.0,
        low=0,
        high=1,
    )
    max_post_edit_steps: int = setting(
        "Joint and indel rules: the most steps that a block takes after its last mask. Masks "
        "that indel adds do not count.",
        number=10,
        default=16,
        low=0,
        high=1024,
    )
    penalty_lambda: float = setting(
        "Joint rule: what is subtracted from the logit of the token to a position's left.",
        number=11,
        default=0.0,
        low=0,
        high=100,
    )
    cache: str = setting(
        "Full attention: 'none' (or '') forwards the whole canvas at every step, 'prefix' reuses "
        "the KV before the block, and 'dual' that after it too. Block diffusion gives the same "
        "tokens for all three.",
        number=12,
        default="prefix",
        choices=("prefix", "dual", *NO_CACHE),
    )
    prefix_look: int = setting(
        "Full attention with a cache: how many positions before the block are forwarded with it.",
        number=13,
        default=0,
        low=0,
        high=INT32_MAX,
    )
    after_look: int = setting(
        "Full attention with the dual cache: how many positions after the block are forwarded with "
        "it. The prefix cache forwards them all.",
        number=14,
        default=0,
        low=0,
        high=INT32_MAX,
    )
    warmup_steps: int = setting(
        "Full attention with a cache: how many of a request's first steps go without it.",
        number=15,
        default=0,
        low=0,
        high=INT32_MAX,
    )
    cont_weight: float = setting(
        "Full attention: the largest weight of iteration smoothing. 0 is off.",
        number=16,
        default=0.0,
        low=0,
        high=1,
    )
    top_k: int = setting(
        "A candidate is drawn from only this many of the likeliest tokens. 0 and -1 mean all.",
        number=17,
        default=0,
        low=-1,
        high=INT32_MAX,
    )
    top_p: float = setting(
        "A candidate is drawn from the fewest likeliest tokens that have this much probability.",
        number=18,
        default=1.0,
        low=0,
        high=1,
    )
    min_p: float = setting(
        "A candidate has at least this share of the likeliest token's probability.",
        number=19,
        default=0.0,
        low=0,
        high=1,
    )
    presence_penalty: float = setting(
        "What is subtracted from the logit of a token that the answer already has.",
        number=20,
        default=0.0,
        low=-2,
        high=2,
    )
    frequency_penalty: float = setting(
        "What is subtracted from a token's logit for each time that the answer has it.",
        number=21,
        default=0.0,
        low=-2,
        high=2,
    )
    repetition_penalty: float = setting(
        "For a token in the prompt or the answer, what divides a positive logit and multiplies a "
        "negative one.",
        number=22,
        default=1.0,
        low=0.01,
        high=100,
    )
    min_tokens: int = setting(
        "How many tokens must come before a stop id.",
        number=23,
        default=0,
        low=0,
        high=INT32_MAX,
    )
    loop: str = setting(
        "What the model sees at each step. Only Nemotron has a choice: seeded, speculative or "
        "jacobi.",
        number=24,
        default="",
        default_in_docs="The model's",
    )
    sub_block_length: int = setting(
        "Subblock loop: how many neighbouring positions the threshold rule sees at a time.",
        number=25,
        default=8,
        low=1,
        high=MAX_BLOCK_LENGTH,
    )
    rank_by: str = setting(
        "Scheduled rule: which masks go first. 'entropy' takes the lowest, 'margin' the widest "
        "lead over the runner-up, and 'confidence' the highest.",
        number=26,
        default="entropy",
        choices=("entropy", "margin", "confidence"),
    )
    schedule_eps: float = setting(
        "Scheduled rule: the share of masks that the schedule leaves for its last step.",
        number=27,
        default=0.001,
        low=0,
        high=1,
    )
    draft_adapter: bool = setting(
        "Speculative loop: whether drafts use the checkpoint's adapter, if it has one. The answer "
        "is the same either way.",
        number=28,
        default=True,
    )
    max_denoising_steps: int = setting(
        "Canvas loop: the most steps that a block takes. A constraint may add one for each "
        "position.",
        number=29,
        default=48,
        low=1,
        high=1024,
    )
    t_max: float = setting(
        "Canvas loop: the temperature of a block's first step.",
        number=30,
        default=0.8,
        low=0,
        high=100,
    )
    t_min: float = setting(
        "Canvas loop: what the temperature falls towards. It must be below t_max.",
        number=31,
        default=0.4,
        low=0,
        high=100,
    )
    entropy_bound: float = setting(
        "Canvas loop: how much entropy, in nats, the positions that a step accepts may add up to.",
        number=32,
        default=0.1,
        low=0,
        high=1000000,
    )
    stability_threshold: int = setting(
        "Canvas loop: for how many steps a block's likeliest tokens must stay the same before it "
        "can end.",
        number=33,
        default=1,
        low=0,
        high=1024,
    )
    confidence_threshold: float = setting(
        "Canvas loop: the mean entropy, in nats, below which a block can end.",
        number=34,
        default=0.005,
        low=0,
        high=100,
    )
