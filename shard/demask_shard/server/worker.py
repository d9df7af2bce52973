"""The process of one rank of the native engine."""

import contextlib
import gc
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NoReturn

from demask.v1 import inference_pb2, shard_pb2
from demask_common.checks import room_for_answer
from demask_common.errors import StartupError
from demask_common.grammar.tokenizer import GrammarTokenizer
from demask_common.logs import configure_logging
from demask_shard.engine.engine import Engine
from demask_shard.engine.model_setup import load_model
from demask_shard.engine.startup import build_engine
from demask_shard.models.loading.checkpoint import Checkpoint
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.running.runner import Runner
from demask_shard.scheduling.messages import Cancel, Report, Request
from demask_shard.server.description import (
    describe,
    fingerprint,
    log_description,
    trained_block_length,
)
from demask_shard.server.link import BlockingLink, Ready, SetProfiling, Setup
from demask_shard.server.profiler import Profiler

log = logging.getLogger(__name__)


class LinkedFront:
    """The front process, as the engine sees it. Calls to the profiler are answered on the way."""

    def __init__(self, link: BlockingLink, profile_dir: str) -> None:
        self._link = link
        self._profiler = Profiler(profile_dir, link.send)

    def receive(self, wait: bool) -> Iterator[Request | Cancel]:
        if wait:
            self._link.has_message(timeout=None)
        while self._link.has_message():
            message = self._link.receive()
            if isinstance(message, SetProfiling):
                self._link.send(self._profiler.switch(message.on))
            else:
                yield message

    def send(self, report: Report) -> None:
        self._link.send(report)
        if report.seconds:
            self._profiler.count_step()


def main(descriptor: int) -> None:
    link = BlockingLink(descriptor)
    with contextlib.suppress(EOFError, ConnectionError):
        setup: Setup = link.receive()
        logs = setup.config.logs
        configure_logging("shard", replace(logs, log_level="error") if setup.rank else logs)
        try:
            engine, ready = start(setup)
        except StartupError as error:
            link.send(error)
            # Staying alive keeps the other ranks from failing too, with a less useful message.
            link.receive()
            return
        # A full collection of torch's objects would stall a step for a tenth of a second.
        gc.freeze()
        link.send(ready)

        peers = [BlockingLink(peer) for peer in setup.peers]
        if setup.rank == 0:
            lead(engine, LinkedFront(link, setup.config.options.profile_dir or ""), followers=peers)
        else:
            follow(engine.runner, leader=peers[0])


def start(setup: Setup) -> tuple[Engine, Ready | None]:
    """Only rank 0 describes the shard."""
    options = setup.config.options
    if options.engine_option or options.trust_remote_code:
        raise StartupError("--engine-option and --trust-remote-code apply only to --engine sglang")
    checkpoint = Checkpoint(options.model, options.revision)
    vocabulary = Vocabulary(checkpoint)
    info = describe(checkpoint, vocabulary, setup.config)
    mask_id = info.mask_id if info.HasField("mask_id") else None
    rendezvous = f"{setup.scratch}/rendezvous"
    loaded = load_model(checkpoint, mask_id, options, rank=setup.rank, rendezvous=rendezvous)
    if setup.rank:
        return build_engine(checkpoint, loaded.model, options), None

    files = vocabulary.files()
    tokenizer = _grammar_tokenizer(files, info)
    engine = build_engine(checkpoint, loaded.model, options, tokenizer)
    info.has_grammar = tokenizer is not None
    info.context_length = engine.limits.context_length
    info.dtype = str(loaded.model.backend.dtype).removeprefix("torch.")
    block_length = info.defaults.block_length
    if room_for_answer(1, info.defaults, info) < 1:
        raise StartupError(
            f"the context length of {info.context_length} holds no block of {block_length} "
            "with a prompt"
        )
    log_description(info)
    identity = fingerprint(checkpoint, loaded.digest, info, files)
    description = shard_pb2.DescribeResponse(
        model=info, fingerprint=identity, has_served_name=bool(options.served_model_name)
    )
    return engine, Ready(description, files, engine.load, trained_block_length(checkpoint, info))


def _grammar_tokenizer(
    files: dict[str, bytes], info: inference_pb2.ModelInfo
) -> GrammarTokenizer | None:
    if not files:
        return None
    try:
        return GrammarTokenizer(files["tokenizer.json"], info.stop_token_ids, info.vocab_size)
    except ValueError as error:
        log.warning(
            "grammars will be refused, since llguidance cannot read the tokenizer: %s", error
        )
        return None


def lead(engine: Engine, front: LinkedFront, followers: list[BlockingLink]) -> NoReturn:
    def broadcast(launched: object) -> None:
        for follower in followers:
            follower.send(launched)

    engine.broadcast = broadcast
    engine.run(front)


def follow(runner: Runner, leader: BlockingLink) -> NoReturn:
    while True:
        runner.launch_layers(leader.receive())
        runner.launch_head(leader.receive())
        list(runner.collect())
