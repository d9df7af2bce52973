"""The engine and the model, in the test's own process."""

import itertools
from array import array
from collections import defaultdict

import numpy as np
import torch
from safetensors.torch import load_file

from demask_common.settings import Settings
from demask_shard.decoding.traits import Traits
from demask_shard.engine.local_front import LocalFront
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.options import EngineOptions
from demask_shard.engine.startup import build_engine
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.running.packing import pack
from demask_shard.running.staging import to_device
from demask_shard.scheduling.messages import Cancel, Request, Update
from demask_shard.server.description import describe, fingerprint
from demask_shard.server.options import ShardConfig, ShardOptions
from demask_shard.step.pages import PAGE_SIZE, PageTable, pages_for
from demask_shard.step.segments import UNLIMITED, Segment, Visibility
from tests.support.checkpoints import DATA, EOS, MASK, original_of

_keys = itertools.count()
TRAITS = Traits(mask_id=MASK, vocab_size=512)


class Driver:
    """Steps an engine by hand."""

    def __init__(self, engine):
        self.engine = engine
        self.front = LocalFront()

    @property
    def model(self):
        return self.engine.runner.model

    @property
    def load(self):
        return self.engine.load

    @property
    def idle(self):
        return self.engine.idle and not self.front.inbox

    def add(self, *requests):
        self.front.inbox += requests

    def cancel(self, key):
        self.front.inbox.append(Cancel(key))

    def step(self):
        """Returns this step's updates, which a server would send only during the next."""
        self.engine.step(self.front)
        self.engine.report(self.front)
        return self.front.take_updates()


def make_engine(model="llada2", mask_id=MASK, tokenizer=None, **options):
    options = EngineOptions(
        **{"device": "cpu", "dtype": "float32", "kv_tokens": 8192, "prefix_cache": False} | options
    )
    checkpoint = Checkpoint(str(DATA / model))
    model = load_model(checkpoint, None if checkpoint.config.gemma else mask_id, options).model
    return Driver(build_engine(checkpoint, model, options, tokenizer))


def fingerprint_of(folder, mask_id=MASK, stop_id=(EOS,), **flags):
    """What a shard with one rank tells routers."""
    options = ShardOptions(device="cpu", mask_id=mask_id, stop_id=stop_id, **flags)
    checkpoint = Checkpoint(str(folder))
    vocabulary = Vocabulary(checkpoint)
    model = describe(checkpoint, vocabulary, ShardConfig(options))
    digest = load_model(checkpoint, model.mask_id, options).digest
    return fingerprint(checkpoint, digest, model, vocabulary.files())


def request(
    prompt,
    max_tokens=32,
    stop_ids=(),
    drafts=False,
    logprobs=False,
    priority=0,
    cache_salt="",
    grammar="",
    logit_bias=None,
    top_logprobs=0,
    scoring=None,
    **settings,
):
    return Request(
        key=next(_keys),
        prompt=prompt,
        max_tokens=max_tokens,
        settings=Settings(**settings),
        stop_ids=frozenset(stop_ids),
        drafts=drafts,
        logprobs=logprobs,
        priority=priority,
        cache_salt=cache_salt,
        grammar=grammar,
        logit_bias=logit_bias or {},
        top_logprobs=top_logprobs,
        scoring=scoring,
    )


def answers(driver, requests, stagger=0):
    """Adds a request every `stagger` steps, and steps as a server does.

    Returns each request's updates joined into one.
    """
    due = list(enumerate(requests))
    for step in itertools.count():
        while due and due[0][0] * stagger <= step:
            driver.add(due.pop(0)[1])
        if driver.idle and not due:
            break
        driver.engine.step(driver.front)
    joined = join_updates(driver.front.take_updates())
    return [joined[each.key] for each in requests]


def join_updates(updates):
    """By the request's key."""
    joined = defaultdict(lambda: Update(key=-1))
    for update in updates:
        whole = joined[update.key]
        assert not whole.last, "an update follows the last"
        whole.token_ids += update.token_ids
        whole.logprobs += update.logprobs
        whole.fixed_at += update.fixed_at
        whole.top_logprobs += update.top_logprobs
        whole.key, whole.stats, whole.finish, whole.failure = (
            update.key,
            update.stats,
            update.finish,
            update.failure,
        )
    return joined


def run(driver, requests, stagger=0):
    """Returns each request's tokens, or its failure."""
    return [answer.failure or answer.token_ids for answer in answers(driver, requests, stagger)]


def segment(start, token_ids, pages, block_length=1, origin=0, lookback=UNLIMITED, **fields):
    visibility = Visibility(block_length, origin, lookback)
    return Segment(
        start, np.array(token_ids, np.int32), PageTable(array("i", pages)), visibility, **fields
    )


def on_device(columns, device=None):
    return columns._make(to_device(columns, device or torch.get_default_device()))


def states_of(model, segments, pages):
    """From one forward on an empty cache of that many pages."""
    inputs = on_device(pack(segments), model.backend.device)
    return model.forward(inputs, model.new_cache(pages * PAGE_SIZE, False))


def logits_of(model, token_ids, attention_block):
    """From one forward, on pages in reverse order."""
    pages = pages_for(len(token_ids))
    states = states_of(
        model, [segment(0, token_ids, reversed(range(pages)), attention_block)], pages
    )
    return model.backend.kernels.linear_float32(states, model.tables.head.weight).cpu()


def largest_logit_error(name, device):
    """Against every expected tensor of a reference checkpoint."""
    model = load_model(
        Checkpoint(str(DATA / name)), MASK, EngineOptions(device=device, dtype="float32")
    ).model
    expected = load_file(DATA / original_of(name) / "logits.safetensors")
    errors = []
    for key in (key for key in expected if key.startswith("logits")):
        _, number, mask = key.split(".")
        token_ids = expected[f"input_ids.{number}"].tolist()
        errors.append((_logits_under(mask, model, token_ids) - expected[key]).abs().max())
    return float(torch.stack(errors).max())


def _logits_under(mask, model, token_ids):
    """`mask` is "full", "causal", "block<length>", or "open<length>" after a causal prefix."""
    if not mask.startswith("open"):
        lengths = {"full": len(token_ids), "causal": 1}
        return logits_of(model, token_ids, lengths.get(mask) or int(mask.removeprefix("block")))
    length = int(mask.removeprefix("open"))
    start, pages = len(token_ids) - length, range(pages_for(len(token_ids)))
    segments = [
        segment(0, token_ids[:start], pages),
        segment(start, token_ids[start:], pages, length, origin=start),
    ]
    states = states_of(model, segments, len(pages))
    return model.backend.kernels.linear_float32(states, model.tables.head.weight).cpu()
