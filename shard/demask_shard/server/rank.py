"""The process that holds the model: `python -m demask_shard.server.rank SOCKET`, started by the front process."""

import contextlib
import ctypes
import gc
import signal
import sys

from demask.v1 import shard_pb2
from demask_common.errors import StartupError
from demask_common.logs import configure_logging
from demask_shard.engine.build import build_engine
from demask_shard.engine.engine import Engine
from demask_shard.models.checkpoint import Checkpoint
from demask_shard.models.vocabulary import Vocabulary
from demask_shard.server.description import describe, fingerprint, log_description
from demask_shard.server.link import BlockingLink, Cancel, Ready, Report
from demask_shard.server.options import ShardConfig

PR_SET_PDEATHSIG = 1


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the front process decides when draining is over
    if sys.platform == "linux":  # die with it even in the middle of a step, so that no orphan keeps a GPU
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    link = BlockingLink(int(sys.argv[1]))
    with contextlib.suppress(EOFError, ConnectionError):
        config: ShardConfig = link.receive()
        configure_logging("shard", config.logs)
        try:
            engine, ready = start(config)
        except StartupError as error:
            link.send(error)
            return
        gc.freeze()  # a full collection of torch's objects would stall a step for a tenth of a second
        link.send(ready)
        serve(engine, link)


def start(config: ShardConfig) -> tuple[Engine, Ready]:
    checkpoint = Checkpoint(config.options.model)
    vocabulary = Vocabulary(checkpoint)
    model = describe(checkpoint, vocabulary, config)
    engine = build_engine(checkpoint, model.mask_id if model.HasField("mask_id") else None, config.options)
    model.context_length = engine.limits.context_length
    log_description(model)
    files = vocabulary.files()
    description = shard_pb2.DescribeResponse(model=model, fingerprint=fingerprint(checkpoint, model, files))
    return engine, Ready(description, files, engine.load)


def serve(engine: Engine, link: BlockingLink) -> None:
    while True:
        if engine.idle:
            link.has_message(timeout=None)
        while link.has_message():
            message = link.receive()
            if isinstance(message, Cancel):
                engine.cancel(message.key)
            else:
                engine.add(message)
        link.send(Report(engine.step(), engine.load))


if __name__ == "__main__":
    main()
