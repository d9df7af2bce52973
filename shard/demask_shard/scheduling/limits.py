from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    """How much one engine takes on."""

    context_length: int  # positions per request
    max_running: int
    max_waiting: int
    token_budget: int  # per step
    total_pages: int
