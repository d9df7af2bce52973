"""The measure by which routers balance shards."""

PROMPT_TOKENS_PER_UNIT = 8  # an answer token takes part in about this many steps, a prompt token in one


def outstanding_work(prompt_tokens: int, max_tokens: int, committed: int = 0) -> int:
    return max_tokens - committed if committed else max_tokens + prompt_tokens // PROMPT_TOKENS_PER_UNIT
