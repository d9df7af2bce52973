"""The benchmark's model on an engine in this process, for measurements that must look inside."""

import gc
import random
from typing import Any

from benchmarks.throughput import BLOCK_LENGTH, SHAPE, STEPS
from demask_common.errors import StartupError
from demask_common.settings import Settings
from demask_shard.engine.startup import build_engine
from demask_shard.engine.engine import Engine
from demask_shard.scheduling.messages import Request
from demask_shard.engine.options import EngineOptions
from demask_shard.models.loading.checkpoint import Checkpoint

MASK_ID = 156895  # prompts use the ids below it
FIXED = Settings(rule="fixed", steps=STEPS, block_length=BLOCK_LENGTH)


def start_engine(**changes: Any) -> Engine:
    options = EngineOptions(load_format="random", device="cuda", **changes)
    try:
        engine = build_engine(Checkpoint(str(SHAPE)), MASK_ID, options)
    except StartupError as error:
        raise SystemExit(str(error)) from None
    gc.freeze()  # as a rank does
    return engine


def replace_requests(engine: Engine, requests: int, prompt_tokens: int, settings: Settings = FIXED) -> None:
    """Leaves the engine with that many requests, all past their first block. The prompts are always the same."""
    for key in range(engine.limits.max_running):
        engine.cancel(key)
    prompts = random.Random(0)
    for key in range(requests):
        engine.add(Request(key, prompts.choices(range(MASK_ID), k=prompt_tokens), 512, settings))
    unheard = set(range(requests))
    while unheard:
        unheard -= {update.key for update in engine.step()}
