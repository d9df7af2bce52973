"""Traces, as otel-tui shows them. It embeds the OpenTelemetry Collector's receiver."""

import os
import pty
import re
import select
import socket
import subprocess
import termios
from contextlib import ExitStack, suppress

import pyte
import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor

from tests.support.servers import Stack, free_port, user, wait_until

ROWS, COLUMNS = 60, 200
SPAN_ROW = re.compile(r"││( *└)?[▼ ]((?:\[!\] )?[a-zA-Z][\w./]*(?: shard)?)")


class Viewer(ExitStack):
    """otel-tui on a terminal whose screen can be read."""

    def __init__(self):
        super().__init__()
        self.grpc_port, self.http_port = free_port(), free_port()
        self._terminal, its_end = pty.openpty()
        termios.tcsetwinsize(its_end, (ROWS, COLUMNS))
        self._screen = pyte.Screen(COLUMNS, ROWS)
        self._stream = pyte.ByteStream(self._screen)
        ports = [f"--grpc={self.grpc_port}", f"--http={self.http_port}"]
        process = subprocess.Popen(
            [
                "setsid",
                "--ctty",
                "otel-tui",
                "--host=127.0.0.1",
                "--disable-internal-metrics",
                *ports,
            ],
            stdin=its_end,
            stdout=its_end,
            stderr=its_end,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8"},
        )
        os.close(its_end)
        self.callback(os.close, self._terminal)
        self.callback(process.wait)
        self.callback(process.kill)

    def is_listening(self):
        self.text()
        with suppress(OSError):
            for port in (self.grpc_port, self.http_port):
                socket.create_connection(("127.0.0.1", port)).close()
            return True

    def press(self, keys):
        os.write(self._terminal, keys)

    def text(self):
        while select.select([self._terminal], [], [], 0.3)[0]:
            self._stream.feed(os.read(self._terminal, 65536))
        return "\n".join(self._screen.display)

    def tree(self):
        """Opens the first trace. Returns its spans' names, indented by their depth."""
        self.press(b"\r")
        wait_until(lambda: "Trace Timeline" in self.text())
        print(self.text())  # pytest shows it for a test that failed
        rows = filter(None, map(SPAN_ROW.match, self.text().splitlines()))
        return [" " * len(row[1] or "") + row[2] for row in rows]


@pytest.fixture
def viewer():
    with Viewer() as viewer:
        wait_until(viewer.is_listening)
        yield viewer


def test_a_failover_leaves_one_trace_from_the_caller_to_the_shard(viewer):
    over_grpc = {"otlp_endpoint": f"http://127.0.0.1:{viewer.grpc_port}"}
    over_http = {"otlp_endpoint": f"http://127.0.0.1:{viewer.http_port}", "otlp_protocol": "http"}
    provider = TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(OTLPSpanExporter(over_grpc["otlp_endpoint"])))

    # Servers send what is left as they stop.
    with (
        Stack(2, over_grpc, **over_http) as stack,
        provider.get_tracer("test").start_as_current_span("caller"),
    ):
        events = stack.client.stream(user("Hi"), max_tokens=256, ignore_eos=True, rule="fixed")
        next(events)
        stack.busy_shard().process.kill()
        assert list(events)[-1].failovers == 1
    wait_until(lambda: "demask-router" in viewer.text() and "demask-shard" in viewer.text())
    assert viewer.tree() == [
        "caller",
        " demask.v1.Inference/Generate",  # The column cuts off "Stream".
        "  prepare",
        "  choose shard",
        "  [!] call shard",
        "  failover",
        "  call shard",
        "   demask.v1.Shard/Generate",
        "    queue",
        "    prefill",
        "    decode",
    ]
