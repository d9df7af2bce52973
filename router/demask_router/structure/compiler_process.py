"""The process behind a Compiler. It loads the tokenizer once, and forks for each job.

A fork costs milliseconds, and the kernel ends one that takes too much time or memory.
"""

import os
import pickle
import resource
import signal
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from demask.errors import DemaskError, invalid
from demask_common.grammar.tokenizer import GrammarTokenizer
from demask_router.structure.compiler import CPU_SECONDS, MEMORY_BYTES, Outcome
from demask_router.structure.form import Form
from demask_router.structure.grammar import compile_form

NICENESS = 5  # The router's streams go first.


def main(control: socket.socket) -> None:
    os.nice(NICENESS)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # A fork has no threads.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the forks.
    connections = _connections(control)
    with next(connections) as first:
        tokenizer = GrammarTokenizer(*_receive(first))
    for connection in connections:
        with connection:
            if os.fork() == 0:
                try:
                    _limit_resources()
                    form, marker_ids = _receive(connection)
                    connection.sendall(pickle.dumps(_compile(form, marker_ids, tokenizer)))
                finally:
                    os._exit(0)


def _connections(control: socket.socket) -> Iterator[socket.socket]:
    while descriptors := socket.recv_fds(control, 1, 1)[1]:
        yield socket.socket(fileno=descriptors[0])


def _receive(connection: socket.socket) -> Any:
    with connection.makefile("rb") as stream:
        message = stream.read()
    connection.sendall(b".")
    return pickle.loads(message)


def _limit_resources() -> None:
    # A failed allocation or a panic would write to the router's log.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    with suppress(FileNotFoundError, ValueError):  # There is no /proc, or a lower limit holds.
        pages = int(Path("/proc/self/statm").read_text().split()[0])
        limit = pages * resource.getpagesize() + MEMORY_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def _compile(form: Form, marker_ids: Mapping[str, int], tokenizer: GrammarTokenizer) -> Outcome:
    try:
        return compile_form(form, marker_ids, tokenizer)
    except DemaskError as error:
        return error
    except RecursionError:
        return invalid(f"{form.field} has too long a chain of references", form.field)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        return invalid(f"{form.field} cannot be compiled: {error!r:.200}", form.field)


if __name__ == "__main__":
    # These errors mean that the router has gone.
    with suppress(ConnectionError, EOFError, StopIteration, pickle.UnpicklingError):
        main(socket.socket(fileno=int(sys.argv[1])))
