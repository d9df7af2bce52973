from dataclasses import dataclass, field
from pathlib import Path

import grpc

from demask import Tls
from demask_common.errors import StartupError
from demask_common.options import option
from demask_common.security import checked_context


@dataclass(frozen=True, kw_only=True)
class RouterOptions:
    http_port: int | None = option(
        None, "A port for the HTTP API, in OpenAI's and Anthropic's forms.", low=0, high=65535
    )
    cors_origin: tuple[str, ...] = option(
        (), "An origin, or *, whose pages may call the HTTP API from a browser; repeatable."
    )
    prefill_min_tokens: int = option(
        2048, "The shortest prompt that goes to a prefill shard, if there is one.", low=1
    )
    prefill_timeout: float = option(
        20.0, "Seconds to wait for a prefill shard before doing without it.", low=0.1, high=86400
    )
    playground: bool = option(True, "Serve the playground at / on the HTTP port.")
    tenant_file: str | None = option(None, "A TOML file of API keys with names and limits.")
    stream_keep_alive: float = option(
        15.0, "Most seconds of silence in an HTTP stream; comments fill it.", low=0.1, high=86400
    )
    balance: str = option(
        "least-work", "How a shard is chosen.", choices=("least-work", "round-robin")
    )
    max_requests: int = option(4096, "Most requests in flight; further ones are refused.", low=1)
    max_failovers: int = option(3, "How often a request may move after its shard fails.", low=0)
    shard_wait: float = option(
        30.0, "Seconds that a request waits when no shard is ready.", low=0, high=86400
    )
    shard_timeout: float = option(
        5.0, "Seconds of silence after which a shard counts as hung.", low=0.5, high=86400
    )


@dataclass(frozen=True, kw_only=True)
class ShardAccess:
    """How a router connects to its shards."""

    shard_ca: str | None = option(
        None, "Use TLS to shards, whose certificates this PEM authority signed."
    )
    shard_cert: str | None = option(None, "The PEM certificate to show to shards, for mutual TLS.")
    shard_key: str | None = option(None, "That certificate's PEM private key.")
    shard_api_key: str | None = option(None, "The API key that shards require.", secret=True)

    def files(self) -> list[str]:
        return [file for file in (self.shard_ca, self.shard_cert, self.shard_key) if file]

    def check(self) -> None:
        if bool(self.shard_cert) != bool(self.shard_key) or (self.shard_cert and not self.shard_ca):
            raise StartupError("--shard-cert and --shard-key need each other, and --shard-ca")
        checked_context(self.shard_cert, self.shard_key, self.shard_ca)

    def read_tls(self) -> "ShardTls | None":
        self.check()
        if not self.shard_ca:
            return None
        files = (self.shard_ca, self.shard_key, self.shard_cert)
        try:
            return ShardTls(pems=tuple(Path(file).read_bytes() if file else None for file in files))
        except OSError as error:
            raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None


@dataclass(frozen=True)
class ShardTls(Tls):
    """It keeps the files' contents, so a shard can join even while one of them is bad."""

    pems: tuple[bytes | None, ...] = field(default=(), repr=False)  # authority, key, certificate

    def credentials(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(*self.pems)
