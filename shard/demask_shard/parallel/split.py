"""Which share of a model each rank holds."""

from dataclasses import dataclass

from demask_common.errors import StartupError


@dataclass(frozen=True)
class Split:
    """One rank's share. Heads, dense widths and the vocabulary are split over all ranks.

    The ranks also form `expert_groups` runs. Each run holds its own experts, and splits their width
    among its ranks. Asking for a share that does not come out even raises a StartupError.

    Under data-parallel attention they also form `attention_groups` runs. Each of those attends for
    its own requests, and splits all the heads among its ranks.
    """

    rank: int = 0
    ranks: int = 1
    expert_groups: int = 1
    attention_groups: int = 1

    def __post_init__(self) -> None:
        groups_by_flag = {"--ep": self.expert_groups, "--dp-attention": self.attention_groups}
        for flag, groups in groups_by_flag.items():
            if self.ranks % groups:
                message = f"{flag} {groups} must divide --tp {self.ranks}"
                raise StartupError(message, flags=[flag, "--tp"])

    @property
    def attention_ranks(self) -> int:
        """How many ranks share one request's heads."""
        return self.ranks // self.attention_groups

    @property
    def attention_group(self) -> int:
        return self.rank // self.attention_ranks

    def share(self, size: int, what: str) -> range:
        _check_divides({"--tp": self.ranks}, self.ranks, what, size)
        return _nth_share(size, self.rank, self.ranks)

    def heads(self, count: int) -> range:
        ranks = self.attention_ranks
        _check_divides(self._attention_flags, ranks, "number of heads", count)
        return _nth_share(count, self.rank % ranks, ranks)

    def kv_heads(self, count: int) -> range:
        """Ranks that outnumber the key/value heads hold copies."""
        ranks, flags = self.attention_ranks, self._attention_flags
        if count % ranks and ranks % count:
            raise StartupError(
                f"{_quotient(flags)} must divide or be a multiple of the {count} key/value heads",
                flags=list(flags),
            )
        shares = min(ranks, count)
        return _nth_share(count, self.rank % ranks * shares // ranks, shares)

    def experts(self, count: int) -> range:
        _check_divides({"--ep": self.expert_groups}, self.expert_groups, "number of experts", count)
        return _nth_share(count, self.rank // self._group_size, self.expert_groups)

    def expert_channels(self, width: int) -> range:
        flags = {"--tp": self.ranks, "--ep": self.expert_groups}
        _check_divides(flags, self._group_size, "experts' width", width)
        return _nth_share(width, self.rank % self._group_size, self._group_size)

    @property
    def is_in_last_expert_group(self) -> bool:
        return self.rank >= self.ranks - self._group_size

    @property
    def _attention_flags(self) -> dict[str, int]:
        if self.attention_groups == 1:
            return {"--tp": self.ranks}
        return {"--tp": self.ranks, "--dp-attention": self.attention_groups}

    @property
    def _group_size(self) -> int:
        return self.ranks // self.expert_groups


def as_slice(share: range, scale: int = 1) -> slice:
    """Indexes the rows of a share whose items take `scale` rows each."""
    return slice(share.start * scale, share.stop * scale)


def _nth_share(size: int, index: int, shares: int) -> range:
    return range(index * size // shares, (index + 1) * size // shares)


def _check_divides(flags: dict[str, int], shares: int, what: str, size: int) -> None:
    if size % shares:
        raise StartupError(f"{_quotient(flags)} must divide the {what}, {size}", flags=list(flags))


def _quotient(flags: dict[str, int]) -> str:
    return " over ".join(f"{flag} {value}" for flag, value in flags.items())
