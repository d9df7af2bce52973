"""Sampling noise as a pure function of (seed, position, step, token id).

No generator holds state, so a draw is the same in any batch, on any device and on any shard.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

LARGEST_BELOW_ONE = 1 - 2**-24  # in float32


def noise_keys(seeds: ArrayLike, positions: ArrayLike, steps: ArrayLike) -> NDArray[np.int32]:
    """Hashes [R] triples into [R, 2] keys, with SplitMix64's finaliser."""
    state = np.zeros(np.shape(positions), np.uint64)
    for part in (seeds, positions, steps):
        state += np.asarray(part, np.int64).astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> 27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> 31
    return state.view(np.int32).reshape(-1, 2)


def gumbel(keys: NDArray[np.int32], token_ids: ArrayLike) -> NDArray[np.float32]:
    """Standard Gumbel noise for [R, 2] keys and [N] or [R, N] token ids, as [R, N]."""
    bits = _random_bits(keys, token_ids)
    # The uniform draw is 1 - tail: float32 resolves a tail near 0 finely, and that is where rare
    # tokens win.
    tail = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, LARGEST_BELOW_ONE)
    noise: NDArray[np.float32] = -np.log(-np.log1p(-tail))
    return noise


def uniform_ids(keys: NDArray[np.int32], vocab_size: int) -> NDArray[np.int32]:
    """One uniformly drawn token id for each of [R, 2] keys."""
    # No token has this id, so the draw is independent of every token's Gumbel noise.
    bits = _random_bits(keys, [vocab_size])[:, 0]
    return np.asarray((bits.astype(np.uint64) * np.uint64(vocab_size)) >> 32, np.int32)


def _random_bits(keys: NDArray[np.int32], token_ids: ArrayLike) -> NDArray[np.uint32]:
    halves = keys.view(np.uint32)
    return _scramble(_scramble(np.asarray(token_ids, np.uint32) ^ halves[:, :1]) + halves[:, 1:])


def _scramble(bits: NDArray[np.uint32]) -> NDArray[np.uint32]:
    """MurmurHash3's 32-bit finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(bits ^ (bits >> 16), np.uint32)
