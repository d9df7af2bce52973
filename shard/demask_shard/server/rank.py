"""A process that holds a share of the model: `python -m demask_shard.server.rank SOCKET`."""

import contextlib
import gc
import sys
from dataclasses import replace

from demask.v1 import shard_pb2
from demask_common.checks import room_for_answer
from demask_common.errors import StartupError
from demask_common.logs import configure_logging
from demask_shard.engine.build import build_engine
from demask_shard.engine.engine import EndedStep, Engine
from demask_shard.engine.plan import Plan
from demask_shard.models.checkpoint import Checkpoint
from demask_shard.models.vocabulary import Vocabulary
from demask_shard.server.description import describe, fingerprint, log_description
from demask_shard.server.link import BlockingLink, Cancel, Ready, Report, SetProfiling, Setup
from demask_shard.server.profiler import Profiler
from demask_shard.server.ranks import die_with_front


def main() -> None:
    die_with_front()
    link = BlockingLink(int(sys.argv[1]))
    with contextlib.suppress(EOFError, ConnectionError):
        setup: Setup = link.receive()
        logs = setup.config.logs
        configure_logging("shard", replace(logs, log_level="error") if setup.rank else logs)
        try:
            engine, ready = start(setup)
        except StartupError as error:
            link.send(error)
            link.receive()  # staying alive keeps the other ranks from failing too, with a message of less use
            return
        gc.freeze()  # a full collection of torch's objects would stall a step for a tenth of a second
        link.send(ready)
        peers = [BlockingLink(descriptor) for descriptor in setup.peers]
        if setup.rank == 0:
            lead(engine, link, peers, Profiler(setup.config.options.profile_dir or "", link.send))
        else:
            follow(engine, peers[0])


def start(setup: Setup) -> tuple[Engine, Ready | None]:
    if setup.config.options.engine_option or setup.config.options.trust_remote_code:
        raise StartupError("--engine-option and --trust-remote-code apply only to --engine sglang")
    checkpoint = Checkpoint(setup.config.options.model)
    vocabulary = Vocabulary(checkpoint)
    model = describe(checkpoint, vocabulary, setup.config)
    mask_id = model.mask_id if model.HasField("mask_id") else None
    engine = build_engine(checkpoint, mask_id, setup.config.options, setup.rank, f"{setup.scratch}/rendezvous")
    if setup.rank:
        return engine, None
    model.context_length = engine.limits.context_length
    if room_for_answer(0, model.defaults.block_length, model) < 1:
        raise StartupError(
            f"the context length of {model.context_length} holds no block of {model.defaults.block_length}"
        )
    log_description(model)
    files = vocabulary.files()
    identity = fingerprint(checkpoint, engine.runner.model.weights.digest, model, files)
    return engine, Ready(shard_pb2.DescribeResponse(model=model, fingerprint=identity), files, engine.load)


def lead(engine: Engine, front: BlockingLink, followers: list[BlockingLink], profiler: Profiler) -> None:
    """Rank 0 alone schedules and chooses tokens, so the ranks cannot diverge."""

    def share(plan: Plan) -> None:
        for follower in followers:
            follower.send(plan)

    def take_messages() -> None:
        while front.has_message():
            match front.receive():
                case Cancel(key):
                    engine.cancel(key)
                case SetProfiling(on):
                    front.send(profiler.switch(on))
                case request:
                    engine.add(request)

    def report(step: EndedStep) -> None:
        front.send(Report(engine.report(step), engine.load, step.ended - step.began))

    unreported = None
    while True:
        if engine.idle:
            if unreported is not None:
                report(unreported)
            unreported = None
            front.has_message(timeout=None)
        take_messages()
        engine.begin_step(share)
        if unreported is not None:
            report(unreported)
        while engine.runner.busy:
            take_messages()
        unreported = engine.end_step()
        profiler.count_step()


def follow(engine: Engine, leader: BlockingLink) -> None:
    while True:
        engine.runner.run(leader.receive())


if __name__ == "__main__":
    main()
