"""Which share of a model each rank holds."""

from dataclasses import dataclass

from demask_common.errors import StartupError


@dataclass(frozen=True)
class Split:
    """One rank's share. Heads, dense widths and the vocabulary are split over all ranks.

    The ranks also form `expert_groups` runs. Each run holds its own experts, and splits their width
    among its ranks. Asking for a share that does not come out even raises a StartupError.
    """

    rank: int = 0
    ranks: int = 1
    expert_groups: int = 1

    def __post_init__(self) -> None:
        if self.ranks % self.expert_groups:
            raise StartupError(
                f"--ep {self.expert_groups} must divide --tp {self.ranks}", flags=["--ep", "--tp"]
            )

    def share(self, size: int, what: str) -> range:
        _check_divides({"--tp": self.ranks}, self.ranks, what, size)
        return _nth_share(size, self.rank, self.ranks)

    def kv_heads(self, count: int) -> range:
        """Ranks that outnumber the key/value heads hold copies."""
        if count % self.ranks and self.ranks % count:
            raise StartupError(
                f"--tp {self.ranks} must divide or be a multiple of the {count} key/value heads",
                flags=["--tp"],
            )
        shares = min(self.ranks, count)
        return _nth_share(count, self.rank * shares // self.ranks, shares)

    def experts(self, count: int) -> range:
        _check_divides({"--ep": self.expert_groups}, self.expert_groups, "number of experts", count)
        return _nth_share(count, self.rank // self._group_size, self.expert_groups)

    def expert_channels(self, width: int) -> range:
        flags = {"--tp": self.ranks, "--ep": self.expert_groups}
        _check_divides(flags, self._group_size, "experts' width", width)
        return _nth_share(width, self.rank % self._group_size, self._group_size)

    @property
    def holds_shared_experts(self) -> bool:
        """Only the last group does, so that they count once."""
        return self.rank >= self.ranks - self._group_size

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
        divisor = " over ".join(f"{flag} {value}" for flag, value in flags.items())
        raise StartupError(f"{divisor} must divide the {what}, {size}", flags=list(flags))
