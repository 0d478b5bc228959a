"""Who is let in.

Invariant: a web page of another origin gets nothing and changes nothing, even with no tokens. A browser names
the page's origin, or says that the request is cross-site; and a page whose own name has been pointed at this
machine gives itself away by the Host header. With no tokens, other users of the machine get nothing either.
"""

import asyncio
import ipaddress
import re
import socket
from collections.abc import Iterable
from weakref import WeakSet

from aiohttp import web

from queue_gateway._peers import OTHER_USER, is_own_user
from queue_gateway._tokens import Permission, Tokens
from queue_gateway.http._errors import HttpError

_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::[0-9]{1,5})?")


class Guard:
    """The checks on a request's origin, user and token."""

    def __init__(self, tokens: Tokens, host: str, allowed_hosts: Iterable[str], *, is_loopback: bool) -> None:
        self._tokens, self._is_loopback = tokens, is_loopback
        own = [] if is_loopback else [socket.gethostname()]
        allowed = {_host_in(name.lower()) or name.lower() for name in allowed_hosts}
        self._names = allowed | {name.lower() for name in ("localhost", host, *own)}
        self._own_connections = WeakSet[asyncio.Transport]()

    def check_origin(self, request: web.Request, *, is_page: bool) -> None:
        authority = request.headers.get("Host", "localhost").lower()
        if not self._is_our_name(_host_in(authority)):
            raise _forbidden(f"This server is not {authority!r:.80}. If it is, start it with --allowed-host.")
        origin = request.headers.get("Origin")
        own_origins = f"http://{authority}", f"https://{authority}"
        is_foreign = origin is not None and origin.lower() not in own_origins
        is_cross_site = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        is_followed_link = is_page and request.headers.get("Sec-Fetch-Dest") == "document"
        if is_foreign or (is_cross_site and not is_followed_link):
            raise _forbidden(
                "A web page of another origin may not use this server. Call it from your backend."
            )

    async def permission(self, request: web.Request, needed: Permission) -> Permission:
        if not self._tokens.are_required:
            await self._check_user(request.transport)
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        permission = self._tokens.permission_of(token.strip() if scheme.lower() == "bearer" else None)
        if permission >= needed:
            return permission
        if permission == Permission.NONE:
            raise HttpError(401, "UnauthorizedError", "Send a valid token as `Authorization: Bearer TOKEN`.")
        raise _forbidden("This token is read-only. Use a read-write one.")

    async def _check_user(self, transport: asyncio.Transport | None) -> None:
        if transport in self._own_connections:
            return
        if transport is None or not await is_own_user(
            *map(transport.get_extra_info, ("sockname", "peername"))
        ):
            raise _forbidden(OTHER_USER)
        self._own_connections.add(transport)

    def _is_our_name(self, host: str | None) -> bool:
        if host is None or host in self._names:
            return host is not None
        try:  # an address cannot be pointed elsewhere, and forwarded ports give a server many
            return ipaddress.ip_address(host).is_loopback or not self._is_loopback
        except ValueError:
            return False


def _host_in(authority: str) -> str | None:
    match = _AUTHORITY.fullmatch(authority)
    return (match[1] or match[2]) if match else None


def _forbidden(message: str) -> HttpError:
    return HttpError(403, "ForbiddenError", message)
