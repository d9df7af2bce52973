"""The decoding keywords.

The client has its own copy, because it is installed without the servers.
"""

from typing import TypedDict


class DecodingOptions(TypedDict, total=False):
    """The fields of the Decoding message in inference.proto. None means the model's default."""

    # BEGIN SETTINGS: `make protos` writes them from common/demask_common/settings.py.
    temperature: float | None
    seed: int | None
    block_length: int | None
    rule: str | None
    threshold: float | None
    steps: int | None
    early_stop: bool | None
    low_threshold: float | None
    edit_threshold: float | None
    max_post_edit_steps: int | None
    penalty_lambda: float | None
    cache: str | None
    prefix_look: int | None
    after_look: int | None
    warmup_steps: int | None
    cont_weight: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    min_tokens: int | None
    loop: str | None
    sub_block_length: int | None
    rank_by: str | None
    schedule_eps: float | None
    draft_adapter: bool | None
    max_denoising_steps: int | None
    t_max: float | None
    t_min: float | None
    entropy_bound: float | None
    stability_threshold: int | None
    confidence_threshold: float | None
    # END SETTINGS
