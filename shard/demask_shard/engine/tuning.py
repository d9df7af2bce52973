"""Finds the fastest tiles for a model's expert products on this card."""

import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from demask_common.cores import usable_cores
from demask_shard.kernels.cuda.expert_tiles import (
    ExpertTile,
    Product,
    Table,
    default_tile,
    save_table,
    suits_persistent_kernel,
)
from demask_shard.kernels.cuda.experts import grouped_product
from demask_shard.kernels.cuda.tile_product import fit_tile
from demask_shard.kernels.cuda.tiles import PersistentTile, Tile, microseconds
from demask_shard.kernels.experts import Routing
from demask_shard.kernels.weights import FP8, Weight, WeightFormat, multiplies_in_fp8
from demask_shard.models.layers.backend import Backend
from demask_shard.models.layers.experts import Experts
from demask_shard.models.loading.checkpoint import Checkpoint

STEP_TOKENS = [32 << doublings for doublings in range(9)]
BLOCK_LENGTH = 32
MOST_SUMS_PER_THREAD = 128  # More would not fit in a thread's registers.
TIMED_MILLISECONDS = 4  # for each tile and size
# The persistent kernel's channels per round.
PERSISTENT_INPUTS = {
    WeightFormat.PLAIN: (64,),
    WeightFormat.PACKED: (128,),
    WeightFormat.FP8_ROWS: (128, 256),
}


class Trial(NamedTuple):
    """One product at one size of step."""

    x: Tensor
    matrices: Weight
    routing: Routing
    gated: bool

    def run(self, tile: ExpertTile) -> Tensor:
        return grouped_product(self.x, self.matrices, self.routing, self.gated, tile=tile)

    def results(self, tile: ExpertTile) -> Tensor:
        """Only the rows of pairs that this rank computes are defined."""
        output = self.run(tile)
        results = output[self.routing.weights.flatten() != 0]
        # The next tile may get this memory, and must not pass for right by leaving it unwritten.
        output.fill_(math.nan)
        return results

    def microseconds(self, tile: ExpertTile) -> float:
        return microseconds(partial(self.run, tile), TIMED_MILLISECONDS)


def tune_experts(checkpoint: Checkpoint, backend: Backend, report: Callable[[str], None]) -> None:
    """Times one layer on random weights, and saves the winners for the shards that start later."""
    config = checkpoint.config
    assert config.moe
    torch.manual_seed(0)
    layer = Experts(config.moe, config.hidden_size, backend)
    routings = [_random_routing(layer, tokens, backend) for tokens in STEP_TOKENS]
    for matrices, gated in ((layer.gate_up, True), (layer.down, False)):
        for expert in range(layer.count):
            matrices.select(expert).write(backend.empty(*matrices.shape[1:]).normal_(0, 0.02))
        trials = []
        for routing in routings:
            rows = len(routing.weights) if gated else routing.weights.numel()
            x = backend.empty(rows, matrices.shape[-1]).normal_()
            trials.append(Trial(x, matrices, routing, gated))
        product = Product(matrices.format, matrices.shape[1:], gated)
        table = _tune_product(product, trials, report)
        report(f"Saved in {save_table(product, backend.device, table)}")


def _random_routing(layer: Experts, tokens: int, backend: Backend) -> Routing:
    """The tokens of a block favour the same experts, so the experts' loads are uneven."""
    device, experts = backend.device, len(layer.bias)
    block_preferences = torch.randn(tokens // BLOCK_LENGTH, experts, device=device)
    logits = block_preferences.repeat_interleave(BLOCK_LENGTH, 0)
    logits += torch.randn_like(logits)
    slots = torch.arange(tokens, dtype=torch.int32, device=device)
    counts = slots.new_zeros(layer.count)
    return backend.kernels.route(logits, layer.bias, layer.routing_rule, slots, counts, None)


def _tune_product(product: Product, trials: list[Trial], report: Callable[[str], None]) -> Table:
    candidates = _compiled_candidates(trials[0])
    table = []
    for trial in trials:
        load = trial.routing.mean_load
        default = default_tile(product, load, trial.x.device)
        expected = trial.results(default)
        # A tile may not change any bit, whatever instructions this card's compiler picks for it.
        tiles = [tile for tile in candidates if torch.equal(trial.results(tile), expected)]
        times = {tile: trial.microseconds(tile) for tile in [default, *tiles]}
        best = min(times, key=times.__getitem__)
        touched = int(trial.routing.counts.count_nonzero())
        report(
            f"{len(trial.routing.weights):5} tokens, {touched:3} experts: "
            f"{times[default]:5.0f} µs by default, and {times[best]:5.0f} µs with {best}"
        )
        table.append((load * math.sqrt(2), best))  # It serves half way to the next size.
    return table


def _compiled_candidates(trial: Trial) -> list[ExpertTile]:
    def compiles(tile: ExpertTile) -> bool:
        try:
            trial.run(tile)
        except OutOfResources:
            return False
        return True

    tiles: list[ExpertTile] = [*sorted(set(_portable_candidates(trial)))]
    tiles += _persistent_candidates(trial)
    with ThreadPoolExecutor(usable_cores()) as threads:
        return list(itertools.compress(tiles, threads.map(compiles, tiles)))


def _portable_candidates(trial: Trial) -> Iterator[Tile]:
    x = trial.x.to(FP8) if multiplies_in_fp8(trial.x, trial.matrices) else trial.x
    # Packed words fill whole cache lines only in the longest rounds.
    is_packed = trial.matrices.format is WeightFormat.PACKED
    round_sizes = (128, 256, 512) if is_packed else (128, 256)  # bytes of a row of x
    for tokens, (outputs, warps), round_bytes, stages in itertools.product(
        (16, 32, 64, 128), ((64, 4), (128, 4), (128, 8)), round_sizes, (2, 3)
    ):
        sums = tokens * outputs * (2 if trial.gated else 1)
        if sums <= MOST_SUMS_PER_THREAD * 32 * warps:
            tile = Tile(tokens, outputs, round_bytes // x.itemsize, warps, stages)
            yield fit_tile(tile, x, trial.matrices, trial.gated)


def _persistent_candidates(trial: Trial) -> list[PersistentTile]:
    if not suits_persistent_kernel(trial.matrices.shape[1:], trial.x.device):
        return []
    sizes = itertools.product((32, 64, 128), PERSISTENT_INPUTS[trial.matrices.format])
    return [PersistentTile(tokens, inputs) for tokens, inputs in sizes]
