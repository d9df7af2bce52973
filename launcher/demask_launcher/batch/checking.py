"""Finds flags that no line could be answered with, before any line is sent."""

from demask.errors import invalid
from demask.v1 import inference_pb2 as pb
from demask.v1.shard_pb2 import ShardGenerateRequest
from demask_common.checks import (
    SPECS,
    check_fit,
    context_overflow,
    resolve_decoding,
    room_for_answer,
)
from demask_launcher.batch.parsing import Defaults


def check_flags(defaults: Defaults, model: pb.ModelInfo) -> None:
    """Raises if the flags would spoil even the shortest request."""
    flags = defaults.options
    settings = {name: value for name, value in flags.items() if name in SPECS}
    shortest = ShardGenerateRequest(
        prompt_ids=[0],
        max_tokens=1,
        decoding=resolve_decoding(pb.Decoding(**settings), model),
        logprobs=flags.get("logprobs") or False,
        priority=flags.get("priority") or 0,
        cache_salt=flags.get("cache_salt") or "",
    )
    check_fit(shortest, model)
    max_tokens = 1 if flags.get("max_tokens") is None else flags["max_tokens"]
    if max_tokens < 1:
        raise invalid(f"max_tokens must be at least 1, not {max_tokens}", "max_tokens")
    if max_tokens > room_for_answer(1, shortest.decoding, model):
        cause = f"--max-tokens {max_tokens} leaves no room for a prompt"
        raise context_overflow(model, cause, "max_tokens")
