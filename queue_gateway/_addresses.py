"""Where a server listens."""

import ipaddress
import socket

from queue_tables import InvalidArgumentError


def address_of(host: str) -> str:
    """Resolve a host to one address, so that what is checked is what is bound, and port 0 gives one port."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise InvalidArgumentError(f"--host {host!r} is not an address ({error}). Try 127.0.0.1.") from None
    return str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0])


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def authority(address: str, port: int) -> str:
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
