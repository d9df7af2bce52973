"""The process that holds SGLang."""

import asyncio
import logging
import math
import os
import socket
import time
from contextlib import aclosing, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from demask.v1 import shard_pb2
from demask_common.errors import StartupError
from demask_common.logs import configure_logging
from demask_shard.decoding.answer import Answer
from demask_shard.models.loading.vocabulary import Vocabulary
from demask_shard.scheduling.messages import Cancel, Failure, Load, Report, Request, Stats, Update
from demask_shard.server.description import (
    describe,
    fingerprint,
    log_description,
    trained_block_length,
)
from demask_shard.server.link import Ready, Setup, encode, receive_async
from demask_shard.sglang_engine.admission import Admission, QueueFullError
from demask_shard.sglang_engine.arguments import engine_arguments, refuse_native_flags, restrict
from demask_shard.sglang_engine.folder import SglangCheckpoint
from demask_shard.sglang_engine.weights import SglangWeights
from demask_shard.step.pages import pages_for

if TYPE_CHECKING:
    from demask_shard.sglang_engine.engine import Sglang

log = logging.getLogger("demask_shard.sglang_engine")

POLL_SECONDS = 0.25
# SGLang wants this much room beyond a request's end, or it cuts the answer short without a word.
SPARE_BLOCKS = 2


class Worker:
    """Keeps the queue on our side, so that it is bounded and measured as the native engine's is."""

    def __init__(self, engine: "Sglang", admission: Admission, front: asyncio.StreamWriter) -> None:
        self._engine = engine
        self._admission = admission
        self._front = front
        self._tasks: dict[int, asyncio.Task[None]] = {}

    async def load(self) -> Load:
        used, total = map(pages_for, await self._engine.kv_positions())
        return Load(
            running=self._admission.running,
            waiting=self._admission.waiting,
            free_pages=total - used,
            total_pages=total,
        )

    async def serve(self, reader: asyncio.StreamReader) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._report_between_chunks())
            while True:
                match await receive_async(reader):
                    case Cancel(key):
                        if task := self._tasks.get(key):
                            task.cancel()
                    case request:
                        task = group.create_task(self._answer(request))
                        self._tasks[request.key] = task
                        task.add_done_callback(lambda _, key=request.key: self._tasks.pop(key))  # type: ignore[misc]

    async def _report_between_chunks(self) -> None:
        """With requests in flight, the front takes silence to mean that SGLang hangs.

        Without `dllm_fdfo`, SGLang sends no chunk while it reads a prompt. It takes KV for each
        block that it reads, so a change in that count is its sign of progress.
        """
        last_used = 0
        while True:
            await asyncio.sleep(POLL_SECONDS)
            used, _ = await self._engine.kv_positions()
            if used != last_used or not self._tasks:
                await self._report()
            last_used = used

    async def _answer(self, request: Request) -> None:
        arrived = time.monotonic()
        block_length = request.settings.block_length
        blocks = math.ceil((len(request.prompt) + request.max_tokens) / block_length) + SPARE_BLOCKS
        try:
            async with self._admission.place(blocks * block_length):
                await self._relay(request, Stats(queue_seconds=time.monotonic() - arrived))
        except QueueFullError:
            await self._report(Update(request.key, failure=Failure.QUEUE_FULL))
        except Exception as error:
            # The error's message may quote the prompt.
            log.error("SGLang failed a request: %s", type(error).__name__)
            await self._report(Update(request.key, failure=Failure.ENGINE))

    async def _relay(self, request: Request, stats: Stats) -> None:
        answer = Answer(request.max_tokens, request.stop_ids)
        began = time.monotonic()
        async with aclosing(self._engine.generate(request.prompt, request.max_tokens)) as chunks:
            async for token_ids in chunks:
                kept = answer.extend(token_ids)
                timed = replace(stats, decode_seconds=time.monotonic() - began)  # prefill included
                if kept:
                    await self._report(Update(request.key, kept, stats=timed, finish=answer.finish))
                else:
                    await self._report()
                if answer.finish:
                    return
        raise EOFError

    async def _report(self, *updates: Update) -> None:
        self._front.write(encode(Report(list(updates), await self.load())))


async def start(setup: Setup, front: asyncio.StreamWriter) -> tuple[Worker, Ready]:
    options = setup.config.options
    refuse_native_flags(options)
    if find_spec("sglang") is None:
        raise StartupError(
            "--engine sglang needs SGLang: install demask's extra of that name, "
            "as in pip install '.[sglang]'"
        )
    checkpoint = SglangCheckpoint(options.model, options.revision)
    vocabulary = Vocabulary(checkpoint)
    model = describe(checkpoint, vocabulary, setup.config)
    restrict(model, checkpoint)
    weights = None if options.load_format == "random" else SglangWeights(checkpoint)
    arguments = engine_arguments(checkpoint, model, options, Path(setup.scratch))
    weights_digest = weights.digest() if weights else "random, by SGLang"

    from demask_shard.sglang_engine.engine import Sglang

    model.dtype = str(arguments["dtype"])
    model.quantization = str(arguments.get("quantization") or "none")
    log.info("starting SGLang with %s", checkpoint.name)
    engine = Sglang(arguments)
    block_length = model.defaults.block_length
    configure_logging("shard", setup.config.logs)  # SGLang has replaced our handler
    longest = (engine.longest_input // block_length - SPARE_BLOCKS) * block_length
    if (options.context_length or 0) > longest:
        raise StartupError(
            f"--context-length {options.context_length} exceeds "
            f"the {longest} positions that SGLang holds"
        )
    model.context_length = options.context_length or longest
    async for _ in engine.generate([0] * (block_length + 1), block_length):  # the warm-up
        pass
    log.info("SGLang %s is warm", engine.version)
    log_description(model)

    _, positions = await engine.kv_positions()
    admission = Admission(positions, options.max_running, options.max_waiting)
    worker = Worker(engine, admission, front)
    files = vocabulary.files()
    identity = fingerprint(checkpoint, weights_digest, model, files)
    description = shard_pb2.DescribeResponse(
        model=model, fingerprint=identity, has_served_name=bool(options.served_model_name)
    )
    trained = trained_block_length(checkpoint, model)
    return worker, Ready(description, files, await worker.load(), trained)


async def serve_front(descriptor: int) -> None:
    reader, writer = await asyncio.open_unix_connection(sock=socket.socket(fileno=descriptor))
    os.set_inheritable(descriptor, False)
    with suppress(EOFError):
        setup: Setup = await receive_async(reader)
        configure_logging("shard", setup.config.logs)
        try:
            worker, ready = await start(setup, writer)
        except StartupError as error:
            writer.write(encode(error))
            await receive_async(reader)
        else:
            writer.write(encode(ready))
            await worker.serve(reader)


def main(descriptor: int) -> None:
    asyncio.run(serve_front(descriptor))
