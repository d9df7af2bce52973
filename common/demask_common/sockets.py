"""What `--host` means. It is decided here once, so that all of a server's ports agree."""

import errno
import ipaddress
import socket
from contextlib import ExitStack
from typing import Any

from demask_common.errors import ExitReason, StartupError

# A name may have addresses that this machine lacks, as `localhost` has ::1 where IPv6 is off.
NO_SUCH_ADDRESS = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def listening_sockets(host: str, port: int) -> list[socket.socket]:
    """Returns a socket for each address of the host, all with the same port."""
    try:
        return _listen_on_all(host.strip("[]"), port)
    except (OSError, UnicodeError) as error:
        reason = str(getattr(error, "strerror", None) or error).split(" (while")[0]
        raise StartupError(
            f"cannot listen on {join_address(host, port)}: {reason}",
            reason=ExitReason.CANNOT_LISTEN,
        ) from None


def _listen_on_all(host: str, port: int) -> list[socket.socket]:
    records = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    sockets = []
    errors = []
    with ExitStack() as opened:
        for ip in dict.fromkeys(ip_of(record[4]) for record in records):
            try:
                listening = opened.enter_context(_listen(ip, port))
            except OSError as error:
                if error.errno not in NO_SUCH_ADDRESS:
                    raise
                errors.append(error)
            else:
                sockets.append(listening)
                port = listening.getsockname()[1]
        if not sockets:
            raise errors[0]
        opened.pop_all()
    return sockets


def _listen(ip: str, port: int) -> socket.socket:
    if ipaddress.ip_address(ip).is_unspecified:
        # gRPC takes both 0.0.0.0 and :: to mean every address of both families.
        if socket.has_dualstack_ipv6():
            return socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
        return socket.create_server(("0.0.0.0", port))
    family, *_, address = socket.getaddrinfo(ip, port, type=socket.SOCK_STREAM)[0]
    return socket.create_server(address, family=family)


def ip_of(address: tuple[Any, ...]) -> str:
    """The IP address in a socket's address, with the interface if it is link-local."""
    ip, _ = socket.getnameinfo(address, socket.NI_NUMERICHOST | socket.NI_NUMERICSERV)
    return ip
