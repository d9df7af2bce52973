"""The engine as the front process sees it."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import AsyncGenerator
from typing import Any

from demask_common.errors import FatalError, StartupError
from demask_shard.engine.messages import Failure, Load, Request, Update
from demask_shard.server.link import Cancel, Ready, Report, encode, receive_async
from demask_shard.server.mailbox import Mailbox
from demask_shard.server.options import ShardConfig


class EngineProcess:
    def __init__(self, config: ShardConfig) -> None:
        self.load = Load()
        self._config = config
        self._mailboxes: dict[int, Mailbox] = {}  # of the requests that the engine holds
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-P", "-m", "demask_shard.server.rank", str(theirs.fileno())]
            # A session of its own keeps a terminal's Ctrl-C away from it.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=sys.stderr, pass_fds=[theirs.fileno()], start_new_session=True
            )

    async def start(self) -> Ready:
        """Returns once the model is loaded and warm."""
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        self._writer.write(encode(self._config))
        ready: Ready | StartupError = await self._receive()
        if isinstance(ready, StartupError):
            raise ready
        self.load = ready.load
        return ready

    async def relay(self) -> None:
        """Delivers updates for as long as the engine lives."""
        while True:
            report: Report = await self._receive()
            self.load = report.load
            for update in report.updates:
                if mailbox := self._mailboxes.get(update.key):
                    mailbox.put(update)
                    if update.last:
                        del self._mailboxes[update.key]

    async def generate(self, request: Request) -> AsyncGenerator[Update, None]:
        """Yields a request's updates. Closing the generator cancels it."""
        options = self._config.options
        if len(self._mailboxes) >= options.max_running + options.max_waiting:  # no need to wait for the step to end
            yield Update(request.key, failure=Failure.QUEUE_FULL)
            return
        mailbox = self._mailboxes[request.key] = Mailbox()
        self._writer.write(encode(request))
        try:
            while not (update := await mailbox.get()).last:
                yield update
            yield update
        finally:
            if self._mailboxes.pop(request.key, None) and not self._writer.is_closing():
                self._writer.write(encode(Cancel(request.key)))

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    async def _receive(self) -> Any:
        try:
            return await receive_async(self._reader)
        except EOFError:
            self._writer.close()
            status = await asyncio.to_thread(self._process.wait)
            raise FatalError(f"the model's process ended with status {status}") from None
