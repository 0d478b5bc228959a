"""Who may read and who may write, for every protocol that the gateway speaks."""

import hashlib
import hmac
from collections.abc import Iterable
from enum import IntEnum


class Permission(IntEnum):
    """What a client may do. Each includes those below it."""

    NONE = 0
    READ = 1
    WRITE = 2


class Tokens:
    """The tokens that a gateway accepts.

    With none at all, whoever is let in may write. Each protocol then lets in only the server's own user.
    """

    def __init__(self, read_write: Iterable[str] = (), read_only: Iterable[str] = ()) -> None:
        self._digests = [
            *((_digest(token), Permission.WRITE) for token in read_write),
            *((_digest(token), Permission.READ) for token in read_only),
        ]

    @property
    def are_required(self) -> bool:
        return bool(self._digests)

    def permission_of(self, token: str | None) -> Permission:
        if not self.are_required:
            return Permission.WRITE
        if token is None:
            return Permission.NONE
        given = _digest(token)
        matches = [permission for digest, permission in self._digests if hmac.compare_digest(digest, given)]
        return max(matches, default=Permission.NONE)


def _digest(token: str) -> bytes:
    """A token's hash. All have one length, so the time that a comparison takes tells nothing."""
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()
