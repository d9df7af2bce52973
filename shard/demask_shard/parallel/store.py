from typing import NamedTuple


class Store(NamedTuple):
    """The TCPStore through which torch.distributed connects the ranks of several hosts."""

    host: str
    port: int
    listening: int | None = None  # For rank 0, the descriptor of the socket to serve it on.
