"""TLS and API keys, on a server's side."""

import hashlib
import hmac
import ssl
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from demask_common.errors import StartupError
from demask_common.options import option
from demask_common.text import decode_text

WRONG_KEY = "the API key is missing or wrong; send it as 'authorization: Bearer KEY'"


@dataclass(frozen=True, kw_only=True)
class SecurityOptions:
    tls_cert: str | None = option(None, "Serve TLS with this PEM certificate chain.")
    tls_key: str | None = option(None, "The certificate's PEM private key.")
    tls_client_ca: str | None = option(
        None, "Require client certificates signed by this PEM authority."
    )
    api_key: str | None = option(
        None, "Keys, between commas, of which callers need one.", secret=True
    )
    api_key_file: str | None = option(None, "A file of further keys, one per line.")

    def tls_context(self) -> ssl.SSLContext | None:
        if not (self.tls_cert or self.tls_key or self.tls_client_ca):
            return None
        if not (self.tls_cert and self.tls_key):
            raise StartupError("TLS needs both --tls-cert and --tls-key")
        context = checked_context(self.tls_cert, self.tls_key, self.tls_client_ca)
        context.verify_mode = ssl.CERT_REQUIRED if self.tls_client_ca else ssl.CERT_NONE
        return context

    def grpc_credentials(self) -> grpc.ServerCredentials | None:
        if not (self.tls_context() and self.tls_key and self.tls_cert):
            return None
        pair = Path(self.tls_key).read_bytes(), Path(self.tls_cert).read_bytes()
        authority = Path(self.tls_client_ca).read_bytes() if self.tls_client_ca else None
        return grpc.ssl_server_credentials(
            [pair], authority, require_client_auth=authority is not None
        )

    def api_keys(self) -> "ApiKeys | None":
        if self.api_key is None and self.api_key_file is None:
            return None
        entries = (self.api_key or "").split(",")
        if self.api_key_file is not None:
            try:
                lines = decode_text(Path(self.api_key_file).read_bytes()).splitlines()
            except (OSError, UnicodeError) as error:
                reason = getattr(error, "strerror", "it is neither UTF-8 nor UTF-16")
                raise StartupError(
                    f"cannot read --api-key-file {self.api_key_file}: {reason}"
                ) from None
            entries += [line for line in lines if not line.lstrip().startswith("#")]
        keys = [entry.strip() for entry in entries if entry.strip()]
        if not keys:
            raise StartupError("--api-key or --api-key-file is set, but holds no key")
        if not all(key.isascii() and key.isprintable() for key in keys):
            raise StartupError("API keys must be printable ASCII")
        return ApiKeys(keys)


def checked_context(cert: str | None, key: str | None, authority: str | None) -> ssl.SSLContext:
    """Loads PEM files. gRPC itself would report a bad one late, or only in its C++ log."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        if cert:
            context.load_cert_chain(cert, key, password="")
    except OSError as error:
        raise StartupError(
            f"cannot use the certificate {cert} with the key {key}: {error.strerror}"
        ) from None
    try:
        if authority:
            context.load_verify_locations(authority)
    except OSError as error:
        raise StartupError(
            f"cannot use the certificate authority {authority}: {error.strerror}"
        ) from None
    return context


class ApiKeys(grpc.aio.ServerInterceptor):
    """Lets through health checks, and calls that bring a key."""

    def __init__(self, keys: Iterable[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def accept(self, authorization: str) -> bool:
        """Compares digests, all of them.

        The time taken thus tells nothing of a key or its length.
        """
        scheme, _, key = authorization.partition(" ")
        given = _digest(key.strip())
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return any(matches) and scheme.lower() == "bearer"

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        details: grpc.HandlerCallDetails,
    ) -> Any:
        metadata = dict(details.invocation_metadata or ())
        authorization = str(metadata.get("authorization", ""))
        if details.method.startswith("/grpc.health.v1.Health/") or self.accept(authorization):
            return await continuation(details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: object, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, WRONG_KEY)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
