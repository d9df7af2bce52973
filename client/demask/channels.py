"""How clients connect."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from demask.errors import invalid

DEFAULT_ADDRESS = "localhost:50051"

CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    # A queued call is quiet, and proxies drop quiet connections.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 1_000),  # gRPC's own grows to two minutes
    ("grpc.use_local_subchannel_pool", 1),  # a new channel is a new connection
    ("grpc.max_receive_message_length", -1),
]


@dataclass(frozen=True)
class Tls:
    """A connection over TLS. The first three are paths of PEM files."""

    # `ca` is what signed the server's certificate. None stands for the public authorities.
    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None  # the client's own, with `key`, for mutual TLS
    key: str | os.PathLike[str] | None = None
    # `server_name` is the name in the server's certificate, if it is not the address's.
    server_name: str | None = None

    def credentials(self) -> grpc.ChannelCredentials:
        if (self.cert is None) != (self.key is None):
            raise invalid("a client certificate and its key must be given together")
        try:
            files = [
                Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert)
            ]
        except OSError as error:
            raise invalid(f"cannot read {error.filename}: {error.strerror}") from None
        return grpc.ssl_channel_credentials(*files)

    def options(self) -> list[tuple[str, Any]]:
        options = list(CHANNEL_OPTIONS)
        if self.server_name:
            options.append(("grpc.ssl_target_name_override", self.server_name))
        return options


def open_channel(address: str, tls: Tls | None) -> grpc.Channel:
    if tls is None:
        return grpc.insecure_channel(address, CHANNEL_OPTIONS)
    return grpc.secure_channel(address, tls.credentials(), tls.options())


def open_async_channel(address: str, tls: Tls | None) -> grpc.aio.Channel:
    if tls is None:
        return grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
    return grpc.aio.secure_channel(address, tls.credentials(), tls.options())


def key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if not api_key:
        return ()
    key = api_key.strip()
    if not (key.isascii() and key.isprintable()):
        raise invalid("api_key must be printable ASCII")
    return (("authorization", f"Bearer {key}"),)
