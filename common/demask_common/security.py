"""TLS and API keys, on a server's side."""

import hashlib
import logging
import re
import ssl
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import grpc

from demask.errors import DemaskError, Reason
from demask_common.errors import StartupError
from demask_common.options import option
from demask_common.tenants import UNNAMED, Tenant, read_tenants
from demask_common.text import decode_text

log = logging.getLogger(__name__)

TRAILING_COMMENT = re.compile(r"\s#")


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
    admin_key: str | None = option(
        None, "Keys, between commas, that turn on the admin service and open it.", secret=True
    )
    admin_key_file: str | None = option(None, "A file of further admin keys, one per line.")

    def files(self) -> list[str]:
        keys = [self.api_key_file, self.admin_key_file]
        return [file for file in (*keys, self.tls_cert, self.tls_key, self.tls_client_ca) if file]

    def tls_context(self) -> ssl.SSLContext | None:
        if not (self.tls_cert or self.tls_key or self.tls_client_ca):
            return None
        if not (self.tls_cert and self.tls_key):
            raise StartupError("TLS needs both --tls-cert and --tls-key")
        context = checked_context(self.tls_cert, self.tls_key, self.tls_client_ca)
        context.verify_mode = ssl.CERT_REQUIRED if self.tls_client_ca else ssl.CERT_NONE
        return context

    def grpc_certificates(self) -> grpc.ServerCertificateConfiguration | None:
        if not (self.tls_context() and self.tls_key and self.tls_cert):
            return None
        try:
            pair = Path(self.tls_key).read_bytes(), Path(self.tls_cert).read_bytes()
            authority = Path(self.tls_client_ca).read_bytes() if self.tls_client_ca else None
        except OSError as error:
            raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None
        return grpc.ssl_server_certificate_configuration([pair], authority)

    def keys(self, tenant_file: str | None = None) -> tuple["ApiKeys | None", "ApiKeys | None"]:
        """The callers' keys and the admin service's."""
        plain_keys = _read_keys(self.api_key, self.api_key_file, "--api-key")
        tenants = {} if tenant_file is None else read_tenants(tenant_file)
        if doubled := tenants.keys() & plain_keys:
            # Otherwise, taking the key from its tenant would leave it working, with no limits.
            raise StartupError(
                f"a key of the tenant {tenants[min(doubled)].name} is also in --api-key, "
                "--api-key-file or DEMASK_API_KEY; remove it there"
            )
        api_keys = dict.fromkeys(plain_keys, UNNAMED) | tenants
        admin_list = _read_keys(self.admin_key, self.admin_key_file, "--admin-key")
        admin_keys = dict.fromkeys(admin_list, UNNAMED)
        if api_keys.keys() & admin_keys.keys():
            raise StartupError("an admin key must not also be an API key")
        is_guarded = bool(api_keys) or tenant_file is not None  # All its tenants may be suspended.
        return ApiKeys(api_keys) if is_guarded else None, ApiKeys(
            admin_keys
        ) if admin_keys else None


def _read_keys(listed: str | None, file: str | None, flag: str) -> list[str]:
    """The result is empty only if neither a list nor a file is given."""
    if listed is None and file is None:
        return []
    entries = (listed or "").split(",")
    if file is not None:
        try:
            lines = decode_text(Path(file).read_bytes()).splitlines()
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "it is neither UTF-8 nor UTF-16")
            raise StartupError(f"cannot read {flag}-file {file}: {reason}") from None
        for line in lines:
            entries += _keys_on(line.strip())
    keys = [entry.strip() for entry in entries if entry.strip()]
    if not keys:
        raise StartupError(f"{flag} or {flag}-file is set, but holds no key")
    if not all(map(_is_printable_ascii, keys)):
        raise StartupError("API keys must be printable ASCII")
    return keys


def _keys_on(line: str) -> list[str]:
    """A line with a comment also counts as a whole, because a key may have " #" in it."""
    if line.startswith("#"):
        return []
    key = TRAILING_COMMENT.split(line)[0]
    return [key, line] if key != line and _is_printable_ascii(line) else [key]


def _is_printable_ascii(key: str) -> bool:
    return key.isascii() and key.isprintable()


class Credentials:
    """The keys and certificates in force, for all of a server's ports."""

    def __init__(self, options: SecurityOptions, tenant_file: str | None = None) -> None:
        self.after_reload: list[Callable[[], Awaitable[None]]] = []
        # These raise StartupError if some other file, which is reloaded with ours, is bad.
        self.checks: list[Callable[[], None]] = []
        self.are_stale = False  # The last reload failed.
        self._options = options
        self._tenant_file = tenant_file
        self._load()

    @property
    def tenants(self) -> set[Tenant]:
        return self.keys.tenants if self.keys else {UNNAMED}

    def tenant_of(self, *authorizations: str) -> Tenant:
        """Whose key is the first right one among these headers. Raises if a key is lacking."""
        if self.keys is None:
            return UNNAMED
        for authorization in authorizations:
            if tenant := self.keys.owner(authorization):
                return tenant
        raise wrong_key()

    async def reload(self) -> bool:
        """Reads the files again, for new calls and connections.

        If one is bad, nothing changes and the result is False.
        """
        try:
            for check in self.checks:
                check()
            self._load()
        except StartupError as error:
            log.error("the old keys and certificates stay in force: %s", error)
            self.are_stale = True
            return False
        self.are_stale = False
        for callback in self.after_reload:
            await callback()
        log.info("reloaded keys and certificates")
        return True

    def for_grpc(self) -> grpc.ServerCredentials | None:
        if self._certificates is None:
            return None
        # gRPC asks for the certificates before each handshake.
        return grpc.dynamic_ssl_server_credentials(
            self._certificates,
            lambda: self._certificates,  # type: ignore[arg-type, return-value]
            require_client_authentication=bool(self._options.tls_client_ca),
        )

    def _load(self) -> None:
        keys, admin_keys = self._options.keys(self._tenant_file)
        tls_context = self._options.tls_context()
        certificates = self._options.grpc_certificates()
        self.keys = keys
        self.admin_keys = admin_keys
        self.tls_context = tls_context
        self._certificates = certificates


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


class ApiKeys:
    """Only digests are compared, so the time taken tells nothing of a key or its length."""

    def __init__(self, owners: Mapping[str, Tenant]) -> None:
        self.tenants = set(owners.values())
        self._owners = {_digest(key): tenant for key, tenant in owners.items()}

    def owner(self, authorization: str) -> Tenant | None:
        scheme, _, key = authorization.partition(" ")
        return self._owners.get(_digest(key.strip())) if scheme.lower() == "bearer" else None

    def accept(self, authorization: str) -> bool:
        return self.owner(authorization) is not None


def admin_off() -> DemaskError:
    message = "the admin service is off; --admin-key-file or DEMASK_ADMIN_KEY turns it on"
    return DemaskError(grpc.StatusCode.PERMISSION_DENIED, message, Reason.ADMIN_OFF)


def wrong_key(kind: str = "API") -> DemaskError:
    message = f"the {kind} key is missing or wrong; send it as 'authorization: Bearer KEY'"
    return DemaskError(grpc.StatusCode.UNAUTHENTICATED, message, Reason.INVALID_API_KEY)


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
