"""The process of one rank of the native engine."""

import contextlib
import gc
import logging
import pickle
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple, NoReturn

from demask.errors import DemaskError
from demask.v1 import group_pb2, inference_pb2, shard_pb2
from demask_common.checks import room_for_answer
from demask_common.errors import StartupError
from demask_common.grammar.tokenizer import GrammarTokenizer
from demask_common.logs import configure_logging
from demask_shard.engine.engine import Engine
from demask_shard.engine.filling import packs_anything
from demask_shard.engine.model_setup import load_model, open_checkpoint
from demask_shard.engine.startup import build_engine
from demask_shard.engine.upkeep import Upkeep
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.parallel.group import Group
from demask_shard.scheduling.messages import Cancel, Report, Request
from demask_shard.server.description import (
    describe,
    fingerprint,
    log_description,
    trained_block_length,
)
from demask_shard.server.link import (
    BlockingLink,
    Chore,
    Done,
    FlushCache,
    Install,
    Ready,
    SetProfiling,
    Setup,
    Sleep,
)
from demask_shard.server.orders import Order, decode_order, encode_order
from demask_shard.server.profiler import Profiler
from demask_shard.server.roles import check_role, page_layout, start_lending
from demask_shard.step.segments import StepInputs
from demask_shard.updating.served import Served

log = logging.getLogger(__name__)


class Worker(NamedTuple):
    engine: Engine
    upkeep: Upkeep
    ready: Ready | None  # Only rank 0 describes the shard.


class LinkedFront:
    """The front process, as the engine sees it. The operator's calls are answered on the way."""

    def __init__(self, link: BlockingLink, worker: Worker, profile_dir: str) -> None:
        self._link = link
        self._worker = worker
        self._profiler = Profiler(profile_dir, link.send)
        self._chore: Chore | None = None

    def receive(self, wait: bool) -> Iterator[Request | Cancel]:
        # The engine waits only when it is idle. At other times, a step may be on the GPU.
        if wait and self._chore:
            self._worker.engine.broadcast(self._chore)
            self._link.send(do_chore(self._chore, self._worker.upkeep))
            self._chore = None
        if wait:
            self._link.has_message(timeout=None)
        while self._link.has_message():
            message = self._link.receive()
            if isinstance(message, SetProfiling):
                self._link.send(self._profiler.switch(message.on))
            elif isinstance(message, FlushCache):
                self._worker.engine.groups.forget_prefixes()
                self._link.send(Done())
            elif isinstance(message, Chore):
                self._chore = message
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
        is_first_on_node = setup.rank % setup.config.ranks_per_node == 0
        configure_logging("shard", logs if is_first_on_node else replace(logs, log_level="error"))
        try:
            worker = start(setup)
        except StartupError as error:
            link.send(error)
            # Staying alive keeps the other ranks from failing too, with a less useful message.
            link.receive()
            return
        # A full collection of torch's objects would stall a step for a tenth of a second.
        gc.freeze()
        link.send(worker.ready)

        peers = [BlockingLink(peer) for peer in setup.peers]
        if setup.rank == 0:
            worker.engine.broadcast = partial(broadcast, peers)
            worker.engine.run(LinkedFront(link, worker, setup.config.options.profile_dir or ""))
        else:
            follow(worker, leader=peers[0])


def start(setup: Setup) -> Worker:
    options = setup.config.options
    if options.engine_option or options.trust_remote_code:
        raise StartupError("--engine-option and --trust-remote-code apply only to --engine sglang")
    checkpoint = open_checkpoint(options)
    check_role(checkpoint, options)
    vocabulary = Vocabulary(checkpoint)
    info = describe(checkpoint, vocabulary, setup.config)
    mask_id = info.mask_id if info.HasField("mask_id") else None
    group = Group(setup.rank, size=options.tp, nodes=setup.config.nodes.nnodes)
    rendezvous = setup.store or f"{setup.scratch}/rendezvous"
    loaded = load_model(checkpoint, mask_id, options, group, rendezvous)
    files = {} if setup.rank else vocabulary.files()
    tokenizer = _grammar_tokenizer(files, info)
    engine = build_engine(checkpoint, loaded.model, options, tokenizer)
    if options.role == "prefill":
        start_lending(engine)
    if setup.rank:
        return Worker(engine, Upkeep(engine, checkpoint, loaded, options), ready=None)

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
    description = shard_pb2.DescribeResponse(
        model=info,
        fingerprint=fingerprint(checkpoint, loaded.digest, info, files),
        base_fingerprint=fingerprint(checkpoint, loaded.rounding, info, files),
        has_served_name=bool(options.served_model_name),
        is_prefill=options.role == "prefill",
        page_layout=page_layout(checkpoint, options, loaded.model.backend),
        packs_weights=packs_anything(loaded.model),
    )
    served = Served(
        checkpoint,
        token_ids=vocabulary.token_ids(),
        chat_template=vocabulary.chat_template,
        dtype=loaded.model.backend.dtype,
        row_scaled=loaded.row_scaled,
    )
    trained_length = trained_block_length(checkpoint, info)
    ready = Ready(description, files, engine.load, trained_length, pickle.dumps(served))
    return Worker(engine, Upkeep(engine, checkpoint, loaded, options), ready)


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


def broadcast(followers: list[BlockingLink], order: Order) -> None:
    if followers:
        data = encode_order(order)
        for follower in followers:
            follower.send_bytes(data)


def follow(worker: Worker, leader: BlockingLink) -> NoReturn:
    engine = worker.engine
    while True:
        order = decode_order(leader.receive_bytes())
        if isinstance(order, StepInputs):
            engine.runner.launch_layers(order)
        elif isinstance(order, list):
            engine.runner.launch_head(order)
            list(engine.runner.collect())
        elif isinstance(order, group_pb2.TransferOrder):
            engine.runner.transfers.obey(order)
        else:
            do_chore(order, worker.upkeep)


def do_chore(chore: Chore, upkeep: Upkeep) -> Done | DemaskError:
    """Any other error leaves the weights in doubt, so it ends the rank."""
    try:
        if isinstance(chore, Install):
            upkeep.install(chore.path)
        elif isinstance(chore, Sleep):
            upkeep.sleep()
        else:
            upkeep.wake()
    except DemaskError as error:
        return error
    return Done()
