"""Times tile shapes for the expert products on the routing of real steps. Its winners go into `experts.TILES`."""

import random
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from benchmarks.throughput import SHAPE
from demask_common.settings import Settings
from demask_shard.engine.build import build_engine
from demask_shard.engine.engine import Engine
from demask_shard.engine.messages import Request
from demask_shard.engine.options import EngineOptions
from demask_shard.kernels.cuda.experts import Tile, grouped_product
from demask_shard.kernels.routing import Routing
from demask_shard.models.checkpoint import Checkpoint

Call = tuple[Tensor, Tensor, Tensor, Routing]  # the arguments of run_experts

CANDIDATES = [
    Tile(16, 64, 128, 4, 3), Tile(16, 64, 64, 4, 4), Tile(16, 128, 64, 4, 3), Tile(16, 32, 128, 4, 4),
    Tile(32, 64, 128, 4, 3), Tile(32, 64, 64, 4, 4), Tile(32, 128, 64, 4, 3), Tile(32, 128, 64, 8, 4),
    Tile(64, 64, 64, 4, 3), Tile(64, 64, 64, 4, 4), Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 8, 4),
    Tile(128, 64, 64, 4, 3), Tile(128, 128, 64, 8, 3), Tile(128, 128, 64, 8, 4), Tile(128, 128, 64, 4, 3),
]  # fmt: skip


def record_step(engine: Engine, requests: int) -> list[Call]:
    """The expert calls of a step in the middle of a block, with that many requests."""
    model, calls = engine.runner.model, list[Call]()
    kernels = model.kernels

    def recording(x: Tensor, gate_up: Tensor, down: Tensor, routing: Routing) -> Tensor:
        calls.append((x, gate_up, down, routing._replace(counts=routing.counts.clone())))
        return kernels.run_experts(x, gate_up, down, routing)

    for key in range(requests):
        engine.add(Request(key, random.choices(range(150_000), k=256), 64, Settings(rule="fixed", steps=8)))
    for _ in range(4):
        engine.step()
    model.kernels = replace(kernels, run_experts=recording)
    engine.step()
    model.kernels = kernels
    for key in range(requests):
        engine.cancel(key)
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


def main() -> None:
    options = EngineOptions(
        load_format="random", cuda_graphs=False, max_running=256, step_tokens=32768, kv_tokens=1 << 17
    )
    engine = build_engine(Checkpoint(str(SHAPE)), 156895, options)
    for requests in (1, 2, 8, 16, 32, 64, 128, 256):
        calls = record_step(engine, requests)
        x, gate_up, _, routing = calls[0]
        hidden = grouped_product(x, gate_up, routing, CANDIDATES[0], gated=True)
        for name, given in (("gate and up", None), ("down", hidden)):
            timings = sorted((milliseconds(partial(multiply_all, calls, tile, given)), tile) for tile in CANDIDATES)
            best = ", ".join(f"{tuple(tile)} {ms:.2f}" for ms, tile in timings[:4])
            print(f"{len(x)} tokens, {name}, ms: {best}")


if __name__ == "__main__":
    main()
