"""Times tile shapes for the expert products on the routing of real steps.

The winners go into `experts.TILES`.
"""

from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import click
import torch
from torch import Tensor

from benchmarks.in_process import Bench
from demask_shard.kernels.cuda import experts
from demask_shard.kernels.cuda.experts import TILES, grouped_product
from demask_shard.kernels.cuda.tiles import Tile
from demask_shard.kernels.experts import Routing
from demask_shard.kernels.weights import Weight

Call = tuple[Tensor, Weight, Weight, Routing]  # the arguments of run_experts

CANDIDATES = {tile for rows in TILES.values() for _, *tiles in rows for tile in tiles} | {
    Tile(16, 64, 64, 4, 4), Tile(32, 64, 128, 4, 3),
    Tile(32, 64, 64, 4, 4), Tile(64, 128, 64, 8, 4),
}  # fmt: skip


def record_step(bench: Bench, requests: int) -> list[Call]:
    """The expert calls of a step in the middle of a block, with that many requests."""
    bench.replace_requests(requests, 256)
    for _ in range(3):
        bench.step()
    with patch.object(experts, "grouped_product", wraps=grouped_product) as recorded:
        bench.step()

    # Each layer makes two calls: the gated product, and then the other.
    arguments = [call.args for call in recorded.call_args_list]
    calls = []
    for (x, gate_up, routing, _), (_, down, _, _) in zip(
        arguments[::2], arguments[1::2], strict=True
    ):
        calls.append((x, gate_up, down, routing))
    return calls


def milliseconds(work: Callable[[], None], repeats: int = 5) -> float:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()
    start.record()
    for _ in range(repeats):
        graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / repeats


def multiply_all(calls: list[Call], tile: Tile, hidden: Tensor | None) -> None:
    for x, gate_up, down, routing in calls:
        if hidden is None:
            grouped_product(x, gate_up, routing, tile, gated=True)
        else:
            grouped_product(hidden, down, routing, tile, gated=False)


@click.command()
@click.option("--quantization", default="none")
def main(quantization: str) -> None:
    bench = Bench(quantization=quantization, cuda_graphs=False, max_running=256, kv_tokens=1 << 18)
    # `TILES` says why FP8 must keep to two warps.
    candidates = [tile for tile in CANDIDATES if quantization == "none" or tile.warps == 2]
    for requests in (1, 8, 32, 64, 256):
        calls = record_step(bench, requests)
        x, gate_up, _, routing = calls[0]
        hidden = grouped_product(x, gate_up, routing, min(CANDIDATES), gated=True)
        for name, given in (("gate and up", None), ("down", hidden)):
            timings = sorted(
                (milliseconds(partial(multiply_all, calls, tile, given)), tile)
                for tile in candidates
            )
            best = ", ".join(f"{tuple(tile)} {ms:.2f}" for ms, tile in timings[:4])
            print(f"{len(x)} tokens, {name}, ms: {best}")


if __name__ == "__main__":
    main()
