from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """How much one engine takes on.

    All but the queue count for each attention group, of which there is usually one.
    """

    context_length: int  # positions per request
    max_running: int
    max_waiting: int
    token_budget: int  # per step
    total_pages: int
    # If the model has sliding layers: the positions in their window, and the size of their pool.
    window: int = 0
    window_pages: int = 0
    groups: int = 1
    pull_seconds: float = 10.0  # the longest that pages may take to come from a prefill shard
