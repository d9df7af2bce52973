"""The port on which Prometheus reads a server's metrics."""

import logging
import socket
import sys
import threading
from contextlib import suppress
from http.server import ThreadingHTTPServer
from typing import Any

from prometheus_client import MetricsHandler

from demask_common.metrics import Metrics

log = logging.getLogger(__name__)


def serve_metrics(listening: socket.socket, metrics: Metrics, caller_timeout: float) -> None:
    server = _MetricsServer(listening, metrics, caller_timeout)
    threading.Thread(target=server.serve_forever, daemon=True).start()


class _MetricsServer(ThreadingHTTPServer):
    """Serves on a socket of ours. Prometheus's own server would choose one address family."""

    def __init__(self, listening: socket.socket, metrics: Metrics, caller_timeout: float) -> None:
        handler = MetricsHandler.factory(metrics.registry)
        super().__init__(listening.getsockname(), handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listening
        self._caller_timeout = caller_timeout

    def finish_request(self, request: Any, client_address: Any) -> None:
        """A connection serves one request. A socket's own timeout would restart with each byte."""
        timer = threading.Timer(self._caller_timeout, _hang_up, [request])
        timer.start()
        try:
            super().finish_request(request, client_address)
        finally:
            timer.cancel()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):
            log.exception("a request for metrics failed")


def _hang_up(connection: socket.socket) -> None:
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
