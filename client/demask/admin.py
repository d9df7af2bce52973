"""The client of the admin service."""

import os
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import grpc

from demask.channels import (
    DEFAULT_ADDRESS,
    Tls,
    check_address,
    is_this_machine,
    key_metadata,
    open_channel,
)
from demask.errors import DemaskError, invalid, translating_errors
from demask.fields import build
from demask.requests import deadline_in
from demask.v1 import admin_pb2 as pb
from demask.v1.admin_pb2_grpc import AdminStub

Folder = str | os.PathLike[str]


@dataclass(frozen=True)
class Reach:
    """The addresses of the shards that took part in a call, and of those that did not."""

    shards: list[str]
    missed: list[str]  # those that were down, loading or draining


@dataclass(frozen=True)
class WeightsUpdate(Reach):
    version: str
    transfer_seconds: float
    check_seconds: float
    install_seconds: float  # Only during these does a shard stand still.


class Admin:
    """A connection to a router, which reaches all its shards, or to one shard.

    `api_key` is the server's admin key. Timeouts are in seconds; failures raise DemaskError.
    """

    def __init__(
        self, address: str = DEFAULT_ADDRESS, *, api_key: str | None = None, tls: Tls | None = None
    ) -> None:
        self._metadata = key_metadata(api_key)
        self._address = check_address(address)
        self._channel = open_channel(address, tls)
        self._stub = AdminStub(self._channel)

    def update_weights(
        self,
        weights: Folder | Mapping[str, Any] | None = None,
        *,
        version: str | None = None,
        adapter: Folder | None = None,
        model: str | None = None,
        host: str | None = None,
        timeout: float | None = None,
    ) -> WeightsUpdate:
        """Replaces all weights with a folder's, or with tensors by their names in a checkpoint.

        Every shard must see a folder under the same path. Tensors travel over torch.distributed,
        and `host` is the address at which the shards reach this process. An `adapter` is merged
        into the folder's weights, or without a folder into the shard's --model.
        """
        request = build(pb.UpdateWeightsRequest, version=version, model=model)
        if adapter is not None:
            request.adapter = _absolute("adapter", adapter)
        if isinstance(weights, Mapping):
            response = self._send(weights, request, host, timeout)
        else:
            if weights is not None:
                request.folder = _absolute("weights", weights)
            response = self._call(self._stub.UpdateWeights, request, timeout)
        return WeightsUpdate(
            **vars(self._reach(response.reach)),
            version=response.version,
            transfer_seconds=response.transfer_seconds,
            check_seconds=response.check_seconds,
            install_seconds=response.install_seconds,
        )

    def sleep(self, *, model: str | None = None, timeout: float | None = None) -> Reach:
        """Lets running answers finish, and then frees the GPUs' memory."""
        request = build(pb.SleepRequest, model=model)
        return self._reach(self._call(self._stub.Sleep, request, timeout).reach)

    def wake(self, *, model: str | None = None, timeout: float | None = None) -> Reach:
        request = build(pb.WakeRequest, model=model)
        return self._reach(self._call(self._stub.Wake, request, timeout).reach)

    def flush_cache(self, *, model: str | None = None, timeout: float | None = None) -> Reach:
        """Empties the prefix cache, which an update and a sleep do anyway."""
        request = build(pb.FlushCacheRequest, model=model)
        return self._reach(self._call(self._stub.FlushCache, request, timeout).reach)

    def _reach(self, message: pb.Reach) -> Reach:
        """A shard that is called directly lists nobody."""
        return Reach(list(message.shards) or [self._address], list(message.missed))

    def _call(self, method: Any, request: object, timeout: float | None) -> Any:
        with _explaining_errors():
            return method(request, timeout=deadline_in(timeout), metadata=self._metadata)

    def _send(
        self,
        tensors: Mapping[str, Any],
        request: pb.UpdateWeightsRequest,
        host: str | None,
        timeout: float | None,
    ) -> pb.UpdateWeightsResponse:
        from demask.broadcast import Sender  # It loads PyTorch.

        host = host or self._own_host()
        sender = Sender(tensors, host)
        request.trainer.host = host
        request.trainer.port = sender.port
        call = self._stub.UpdateWeights.future(
            request, timeout=deadline_in(timeout), metadata=self._metadata
        )
        try:
            sender.start(has_ended=call.done)
            with _explaining_errors():
                response: pb.UpdateWeightsResponse = call.result()
            return response
        except DemaskError as error:
            if sender.failure:
                error.add_note(f"Sending the tensors failed: {sender.failure}")
            raise
        finally:
            call.cancel()

    def _own_host(self) -> str:
        if is_this_machine(self._address):
            return "127.0.0.1"
        try:
            return socket.gethostbyname(socket.gethostname())
        except OSError:
            message = "this machine's name has no address; pass the one that shards reach as host"
            raise invalid(message, "host") from None

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        with translating_errors():
            yield
    except DemaskError as error:
        if error.code != grpc.StatusCode.DEADLINE_EXCEEDED:
            raise
        message = "the timeout has passed; some shards may have acted, and it is safe to repeat"
        raise DemaskError(error.code, message) from None


def _absolute(name: str, folder: Folder) -> str:
    """A shard's working directory is not the caller's."""
    if not isinstance(folder, str | os.PathLike) or not os.fspath(folder):
        wanted = "a folder, or a mapping such as state_dict()" if name == "weights" else "a folder"
        raise invalid(f"{name} must be {wanted}, not {folder!r:.80}", name)
    return str(Path(folder).expanduser().absolute())
