"""A benchmark's model on an engine in this process, for measurements that must look inside."""

import gc
import random
from pathlib import Path
from typing import Any

from benchmarks.cases import SHAPE, TOKEN_IDS
from demask_common.errors import StartupError
from demask_common.settings import Settings
from demask_shard.engine.local_front import LocalFront
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.engine.startup import build_engine
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.scheduling.messages import Cancel, Request, Update


class Bench:
    """Drives the engine's own loop, step by step."""

    def __init__(self, shape: Path = SHAPE, **changes: Any) -> None:
        options = EngineOptions(load_format="random", device="cuda", **changes)
        try:
            checkpoint = Checkpoint(str(shape))
            mask_id, _ = Vocabulary(checkpoint).control_ids(None, ())
            self.loaded = load_model(checkpoint, mask_id, options)
            self.engine = build_engine(checkpoint, self.loaded.model, options)
        except StartupError as error:
            raise SystemExit(str(error)) from None
        self._front = LocalFront()
        gc.freeze()  # as a rank does

    def step(self) -> list[Update]:
        self.engine.step(self._front)
        return self._front.take_updates()

    def replace_requests(self, requests: int, prompt_tokens: int, settings: Settings) -> None:
        """Leaves the engine with that many requests, all past their first block.

        The prompts are always the same, and are read anew.
        """
        self._front.inbox += [Cancel(key) for key in self.engine.groups.jobs]
        self.step()
        self.engine.groups.forget_prefixes()
        prompts = random.Random(0)
        max_tokens = max(512, 4 * settings.block_length)
        for key in range(requests):
            prompt = prompts.choices(TOKEN_IDS, k=prompt_tokens)
            self._front.inbox.append(Request(key, prompt, max_tokens=max_tokens, settings=settings))
        unheard = set(range(requests))
        while unheard:
            unheard -= {update.key for update in self.step()}
