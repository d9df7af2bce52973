"""The engine and the model, in the test's own process."""

import itertools
from collections import defaultdict

import torch
from safetensors.torch import load_file

from demask_common.settings import Settings
from demask_shard.decoding.segment import Segment
from demask_shard.engine.build import build_engine, load_model
from demask_shard.engine.messages import Request
from demask_shard.engine.options import EngineOptions
from demask_shard.engine.plan import Placement, pack
from demask_shard.engine.staging import to_device
from demask_shard.kernels.batch import PAGE_SIZE
from demask_shard.models.checkpoint import Checkpoint
from tests.support.checkpoints import DATA, MASK, original_of

_keys = itertools.count()


def make_engine(model="llada2", mask_id=MASK, **options):
    options = {"device": "cpu", "dtype": "float32", "kv_tokens": 8192, "prefix_cache": False} | options
    return build_engine(Checkpoint(str(DATA / model)), mask_id, EngineOptions(**options))


def request(prompt, max_tokens=32, stop_ids=(), drafts=False, logprobs=False, **settings):
    return Request(next(_keys), prompt, max_tokens, Settings(**settings), frozenset(stop_ids), drafts, logprobs)


def run(engine, requests, stagger=0):
    """Adds a request every `stagger` steps. Returns each one's tokens, or its failure."""
    results = defaultdict(list)
    due = list(enumerate(requests))
    for step in itertools.count():
        while due and due[0][0] * stagger <= step:
            engine.add(due.pop(0)[1])
        if engine.idle and not due:
            return [results[each.key] for each in requests]
        for update in engine.step():
            results[update.key] = update.failure or results[update.key] + update.token_ids


def on_device(columns, device=None):
    return columns._make(to_device(columns, device or torch.get_default_device()))


def logits_of(model, token_ids, attention_block):
    """From one forward of up to 96 tokens, without a cache."""
    plan = pack([Segment(0, token_ids)], [Placement.on([2, 0, 3], attention_block)], model.tile_tokens)
    batch = on_device(plan.tokens, model.device)
    return model.logits(model.forward(batch, model.new_cache(4 * PAGE_SIZE, False))).cpu()


def largest_logit_error(name, device):
    """Against every expected tensor of a reference checkpoint."""
    model = load_model(Checkpoint(str(DATA / name)), MASK, EngineOptions(device=device, dtype="float32"))
    expected = load_file(DATA / original_of(name) / "logits.safetensors")
    errors = []
    for key in (key for key in expected if key.startswith("logits")):
        _, number, mask = key.split(".")
        token_ids = expected[f"input_ids.{number}"].tolist()
        block = len(token_ids) if mask == "full" else int(mask.removeprefix("block"))
        errors.append((logits_of(model, token_ids, block) - expected[key]).abs().max())
    return float(torch.stack(errors).max())
