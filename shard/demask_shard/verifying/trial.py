"""The engine's part of a verification, which runs in rank processes as a shard does."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from demask.v1 import inference_pb2 as pb
from demask_common.errors import StartupError
from demask_common.lifetime import first_of
from demask_common.logs import configure_logging
from demask_shard.engine.engine import Engine
from demask_shard.server.launch import RankGroup
from demask_shard.server.link import BlockingLink, Setup
from demask_shard.server.options import ShardConfig
from demask_shard.server.worker import broadcast, follow, start
from demask_shard.verifying.differences import Difference, precision_of
from demask_shard.verifying.generation import Generation, generate
from demask_shard.verifying.layers import LayerRunner
from demask_shard.verifying.samples import requests_for
from demask_shard.verifying.stages import Stages


@dataclass(frozen=True)
class Trial:
    reference: Stages
    prompts: list[list[int]]
    max_tokens: int
    wants_stages: bool


@dataclass
class Outcome:
    precision: str
    differences: list[Difference]
    stages: Stages | None  # the engine's own, if they were wanted
    generation: Generation


RunTrial = Callable[[ShardConfig, Trial], Outcome]


def run_on_ranks(config: ShardConfig, trial: Trial) -> Outcome:
    async def converse(group: RankGroup) -> Outcome:
        await asyncio.gather(*(rank.start(config) for rank in group.ranks))
        for rank in group.ranks:
            rank.send(trial)
        # The other ranks send nothing more, so listening to them only notices if one dies.
        replies = [asyncio.ensure_future(rank.receive()) for rank in group.ranks]
        await first_of(*replies)
        outcome: Outcome = replies[0].result()
        return outcome

    group = RankGroup(config, module=__name__)
    try:
        return asyncio.run(converse(group))
    finally:
        group.kill()


def run_layers(engine: Engine, trial: Trial) -> tuple[list[Difference], Stages | None]:
    layers = LayerRunner(engine.runner.model, trial.reference.sample)
    differences = list(layers.differences(trial.reference))
    return differences, layers.stages() if trial.wants_stages else None


def lead(engine: Engine, model: pb.ModelInfo, trial: Trial) -> Outcome:
    differences, stages = run_layers(engine, trial)
    generation = generate(engine, requests_for(trial.prompts, trial.max_tokens, model))
    return Outcome(precision_of(engine.runner.model.backend), differences, stages, generation)


def main(descriptor: int) -> None:
    link = BlockingLink(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        setup: Setup = link.receive()
        logs = setup.config.logs
        configure_logging("shard", replace(logs, log_level="error") if setup.rank else logs)
        peers = [BlockingLink(peer) for peer in setup.peers]
        try:
            worker = start(setup)
            link.send(None)
            trial: Trial = link.receive()
            if worker.ready:
                worker.engine.broadcast = partial(broadcast, peers)
                link.send(lead(worker.engine, worker.ready.description.model, trial))
            else:
                run_layers(worker.engine, trial)
                follow(worker, leader=peers[0])
        except StartupError as error:
            link.send(error)
        link.receive()  # Staying alive keeps the other ranks from failing.
