"""The socket that the server listens on."""

import ipaddress
import logging
import socket

from layerfeed.common.errors import OptionError

log = logging.getLogger("layerfeed")


def listen(host: str, port: int) -> socket.socket:
    """A socket that listens already, so that no other program can take its port."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        # Of the two addresses of "localhost", more clients try that of IPv4.
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise OptionError(
            f"Cannot listen on port {port} of {host!r}: {error}. Give another --port or --host."
        ) from None
    # Connections inherit this. Without it, a small write waits for the one before to be answered.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether a name or an address can only mean this machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def warn_if_open_to_all(host: str, api_key: str | None) -> None:
    if not (api_key or is_loopback(host)):
        log.warning(
            "Anyone who can reach %s can use the model, since there is no key. "
            "Set LAYERFEED_API_KEY, or give --api-key.",
            host,
        )
