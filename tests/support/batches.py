"""Batch files, and the command that answers them."""

import contextlib
import json
import subprocess

from tests.support.servers import DEMASK

SORT, SORTED = "Sort 5, 3, 9, 1", "1, 3, 5, 9"


def jsonl(*lines):
    return b"".join(
        (line if isinstance(line, bytes) else json.dumps(line).encode()) + b"\n" for line in lines
    )


def records_of(output):
    return [json.loads(line) for line in output.decode().splitlines()]


@contextlib.contextmanager
def started(server, folder, data, *arguments, **details):
    (folder / "in").write_bytes(data)
    line = [*DEMASK, "generate", "--address", server.address, "--input", folder / "in", *arguments]
    with subprocess.Popen(
        line, **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | details
    ) as process:
        try:
            yield process
        finally:
            process.kill()
