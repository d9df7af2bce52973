"""Compiles grammars in other processes, so that no schema can stall or exhaust the router."""

import asyncio
import hashlib
import os
import pickle
import socket
import subprocess
import sys
import weakref
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from copy import copy

import grpc

from demask.errors import DemaskError, Reason, invalid
from demask.v1 import inference_pb2 as pb
from demask_common.tether import Tethered
from demask_router.structure.form import Form

CPU_SECONDS = 5
MEMORY_BYTES = 256 * 2**20
MAX_RUNNING = 4
CACHE_BYTES = 32 * 2**20
ENTRY_BYTES = 1024  # what an entry of the cache takes beside its grammar, at most
PROGRAM = "demask_router.structure.compiler_process"

Outcome = str | DemaskError  # a grammar, or the reason why there is none


class Compiler:
    """One model's compiler. Its process starts with the first grammar, and forks for each."""

    def __init__(self, tokenizer_json: bytes, model: pb.ModelInfo) -> None:
        self._vocabulary = (tokenizer_json, list(model.stop_token_ids), model.vocab_size)
        self._process: _Process | None = None
        self._starting = asyncio.Lock()
        self._places = asyncio.Semaphore(MAX_RUNNING)
        # Both are keyed by a hash of the job.
        self._cache: OrderedDict[bytes, Outcome] = OrderedDict()  # least recently used first
        self._running: dict[bytes, asyncio.Task[Outcome]] = {}
        self._cached_bytes = 0

    async def grammar(self, form: Form, marker_ids: Mapping[str, int]) -> str:
        job = pickle.dumps((form, marker_ids))
        key = hashlib.sha256(job).digest()
        if self._is_new(key):
            # A job starts only once it has a place, so callers that give up leave no queue behind.
            await self._places.acquire()
            if self._is_new(key):
                self._running[key] = asyncio.create_task(self._compile(key, job, form))
            else:
                self._places.release()

        if key in self._running:
            # Requests with the same form share a job, which goes on even if they all leave.
            outcome = await asyncio.shield(self._running[key])
        else:
            self._cache.move_to_end(key)
            outcome = self._cache[key]
        if isinstance(outcome, DemaskError):
            raise copy(outcome)  # The cached one must not collect tracebacks.
        return outcome

    def _is_new(self, key: bytes) -> bool:
        return key not in self._cache and key not in self._running

    async def _compile(self, key: bytes, job: bytes, form: Form) -> Outcome:
        try:
            process = await self._live_process()
            outcome = await process.run(job)
        except OSError as error:
            message = f"the router's grammar compiler failed ({error}); try again"
            return DemaskError(grpc.StatusCode.UNAVAILABLE, message, Reason.OVERLOADED)
        finally:
            del self._running[key]
            self._places.release()
        if outcome is None:
            limits = f"{CPU_SECONDS} s of CPU time and {MEMORY_BYTES >> 20} MiB"
            # This is not cached, because something else may have killed the fork.
            return invalid(f"{form.field} is too complex to compile within {limits}", form.field)
        self._remember(key, outcome)
        return outcome

    async def _live_process(self) -> "_Process":
        async with self._starting:
            if self._process is None or not self._process.is_alive():
                process = _Process()
                await process.exchange(pickle.dumps(self._vocabulary))
                self._process = process
            return self._process

    def _remember(self, key: bytes, outcome: Outcome) -> None:
        self._cache[key] = outcome
        self._cached_bytes += sys.getsizeof(outcome) + ENTRY_BYTES
        while self._cached_bytes > CACHE_BYTES:
            _, oldest = self._cache.popitem(last=False)
            self._cached_bytes -= sys.getsizeof(oldest) + ENTRY_BYTES


class _Process:
    """Each exchange has a socket pair of its own, one end of which is sent to the process."""

    def __init__(self) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._child = Tethered(
                [sys.executable, "-P", "-m", PROGRAM, str(theirs.fileno())],
                os.environ,
                pass_fds=[theirs.fileno()],
                stdout=subprocess.DEVNULL,
            )
        # The process ends when the router forgets its model.
        weakref.finalize(self, self._child.kill)
        weakref.finalize(self, self._control.close)

    def is_alive(self) -> bool:
        return self._child.process.poll() is None

    async def run(self, job: bytes) -> Outcome | None:
        """None means that the job's fork ran into a limit."""
        reply = await self.exchange(job)
        with suppress(EOFError, pickle.UnpicklingError):
            outcome: Outcome = pickle.loads(reply)
            return outcome
        return None

    async def exchange(self, message: bytes) -> bytes:
        ours, theirs = socket.socketpair()
        reader, writer = await asyncio.open_unix_connection(sock=ours)
        try:
            with theirs:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            writer.write(message)
            writer.write_eof()
            # The first byte tells a job that failed from one that was never begun.
            if not await reader.read(1):
                raise ConnectionError("its process has exited")
            return await reader.read()
        finally:
            writer.close()
