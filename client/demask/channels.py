"""How clients connect."""

import ipaddress
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from demask.errors import invalid

DEFAULT_ADDRESS = "localhost:50051"
MAX_MESSAGE_BYTES = 4 << 20  # the largest request that a server reads

CHANNEL_OPTIONS: list[tuple[str, Any]] = [
    # A queued call is quiet, and proxies drop quiet connections.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 250),
    ("grpc.max_reconnect_backoff_ms", 1_000),  # gRPC's own grows to two minutes
    # A server may return under its name at a new address. gRPC would look again after 30 s.
    ("grpc.dns_min_time_between_resolutions_ms", 1_000),
    ("grpc.use_local_subchannel_pool", 1),  # a new channel is a new connection
    ("grpc.max_receive_message_length", -1),
]
# gRPC takes a bare HOST:PORT, or one after a scheme such as `dns:///` or `ipv4:`.
SCHEME = re.compile(r"^(dns|ipv4|ipv6):(//[^/]*/|/)?")
WEB_SCHEMES = ("http", "https", "grpc", "grpcs", "tcp")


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
            raise invalid("a client certificate and its key must be given together", "tls")
        try:
            files = [
                Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert)
            ]
        except OSError as error:
            raise invalid(f"cannot read {error.filename}: {error.strerror}", "tls") from None
        return grpc.ssl_channel_credentials(*files)

    def options(self) -> list[tuple[str, Any]]:
        options = list(CHANNEL_OPTIONS)
        if self.server_name:
            options.append(("grpc.ssl_target_name_override", self.server_name))
        return options


def check_address(address: str) -> str:
    """gRPC would take a URL for a host's name, and then report that DNS does not know it."""
    scheme, separator, rest = address.partition("://")
    if separator and scheme.lower() in WEB_SCHEMES:
        host_and_port = rest.partition("/")[0]
        raise invalid(
            f"address must be HOST:PORT without a scheme, such as {host_and_port!r:.200}, "
            "with the server's gRPC port (--port) and not its --http-port",
            "address",
        )
    return address


def open_channel(address: str, tls: Tls | None) -> grpc.Channel:
    options = _channel_options(address, tls, direct=False)
    if tls is None:
        return grpc.insecure_channel(address, options)
    return grpc.secure_channel(address, tls.credentials(), options)


def open_async_channel(address: str, tls: Tls | None, *, direct: bool = False) -> grpc.aio.Channel:
    """A `direct` channel is to a nearby server, so it ignores the environment's proxy."""
    options = _channel_options(address, tls, direct=direct)
    if tls is None:
        return grpc.aio.insecure_channel(address, options)
    return grpc.aio.secure_channel(address, tls.credentials(), options)


def _channel_options(address: str, tls: Tls | None, *, direct: bool) -> list[tuple[str, Any]]:
    options = tls.options() if tls else list(CHANNEL_OPTIONS)
    # gRPC would send even a call to loopback through `https_proxy` or `http_proxy`.
    if direct or is_this_machine(address):
        options.append(("grpc.enable_http_proxy", 0))
    if direct:
        # Despite its name this bounds an attempt to connect, which is otherwise 20 s. A name is
        # looked up again only after an attempt fails, and a machine that is gone never refuses.
        options.append(("grpc.min_reconnect_backoff_ms", 2_000))
    return options


def is_this_machine(address: str) -> bool:
    """Goes by the spelling alone, because a name may be one that only the proxy can look up."""
    host = SCHEME.sub("", address).partition(",")[0]
    if host.startswith("["):
        host = host[1:].partition("]")[0]
    elif host.count(":") == 1:
        host = host.partition(":")[0]
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        last_label = host.lower().removesuffix(".").rpartition(".")[2]
        return last_label == "localhost"
    if isinstance(ip, ipaddress.IPv6Address) and ip.ipv4_mapped:
        ip = ip.ipv4_mapped
    # A server on all interfaces announces the unspecified address, 0.0.0.0 or ::.
    return ip.is_loopback or ip.is_unspecified


def key_metadata(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if not api_key:
        return ()
    key = api_key.strip()
    if not (key.isascii() and key.isprintable()):
        raise invalid("api_key must be printable ASCII", "api_key")
    return (("authorization", f"Bearer {key}"),)


def trace_metadata() -> tuple[tuple[str, str], ...]:
    """Names the caller's current span, if the program uses OpenTelemetry and has one."""
    if "opentelemetry.trace" not in sys.modules:
        return ()
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    headers: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(headers)
    return tuple(headers.items())
