"""One HTTP connection, which a silent caller can hold for --caller-timeout only."""

import asyncio
import logging
import socket
import struct
import sys
from collections.abc import Callable
from typing import Any

from aiohttp import web

from demask_router.http.keys import REQUEST_ID

log = logging.getLogger(__name__)

CHECKS_PER_TIMEOUT = 10
# From Linux's `struct tcp_info`: tcpi_unacked, tcpi_bytes_acked and tcpi_notsent_bytes.
TCP_INFO = struct.Struct("=24xI92xQ16xI")
RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # a `struct linger` that is on, with no time
# After a refusal, the rest of a body is discarded for this long, so that the caller can finish
# sending it and then read why.
LINGER_SECONDS = 10


class Connection(web.RequestHandler):
    """Is closed if it has waited too long for a request's headers, or for its reply to be read.

    No clock runs while the caller waits for us. `refuse_malformed` answers what aiohttp refuses
    before any middleware sees it.
    """

    def __init__(
        self,
        server: web.Server,
        timeout: float,
        refuse_malformed: Callable[[web.BaseRequest], web.StreamResponse],
    ) -> None:
        loop = asyncio.get_running_loop()
        linger = min(LINGER_SECONDS, timeout)
        super().__init__(server, loop=loop, access_log=None, lingering_time=linger)  # type: ignore[arg-type]
        self.opened_at = loop.time()
        self.serving = False  # true from a request's headers to the end of its reply
        self._caller_timeout = timeout
        self._refuse_malformed = refuse_malformed
        self._bytes_acked = 0
        self._bytes_buffered = 0
        self._waiting_since = self.opened_at

    @property
    def age(self) -> float:
        return asyncio.get_running_loop().time() - self.opened_at

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._waiting_since = asyncio.get_running_loop().time()
        # aiohttp forgets the transport once it asks it to close, which waits for a reader.
        self._watched = transport
        self._socket = transport.get_extra_info("socket")
        self._check_later()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._next_check.cancel()
        super().connection_lost(exc)

    async def finish_response(
        self, request: web.BaseRequest, resp: web.StreamResponse, start_time: float | None
    ) -> tuple[web.StreamResponse, bool]:
        if REQUEST_ID not in request:
            resp = self._refuse_malformed(request)
        try:
            return await super().finish_response(request, resp, start_time)
        finally:
            self.serving = False
            self._waiting_since = asyncio.get_running_loop().time()

    def _check_later(self) -> None:
        delay = self._caller_timeout / CHECKS_PER_TIMEOUT
        self._next_check = asyncio.get_running_loop().call_later(delay, self._check)

    def _check(self) -> None:
        try:
            bytes_acked, kernel_has_unread = _kernel_progress(self._socket)
        except OSError:
            return  # The socket has just been closed.
        bytes_buffered = self._watched.get_write_buffer_size()
        has_unread = kernel_has_unread or bytes_buffered > 0
        has_read_more = bytes_acked > self._bytes_acked or bytes_buffered < self._bytes_buffered
        now = asyncio.get_running_loop().time()
        if has_read_more or (self.serving and not has_unread):
            self._waiting_since = now
        self._bytes_acked = bytes_acked
        self._bytes_buffered = bytes_buffered

        if now - self._waiting_since < self._caller_timeout:
            self._check_later()
            return
        if has_unread:
            log.info("ended an HTTP reply that its caller did not read (--caller-timeout)")
            # Otherwise the kernel would keep the unsent bytes.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, RESET_ON_CLOSE)
        self._watched.abort()


def _kernel_progress(connection: socket.socket) -> tuple[int, bool]:
    """How many bytes the caller has acknowledged, and whether more are waiting for it.

    The kernel's buffers hide megabytes of a reader's progress from a writer. Where the kernel does
    not tell, as on macOS, only the transport's own buffer shows progress, in coarser steps.
    """
    if sys.platform != "linux":
        return 0, False
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
    unacked_segments, bytes_acked, unsent_bytes = TCP_INFO.unpack(info.ljust(TCP_INFO.size, b"\0"))
    return bytes_acked, bool(unacked_segments or unsent_bytes)
