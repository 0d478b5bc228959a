"""A transaction as PostgreSQL's `pgoutput` sends it, for damage that no server would do."""

import struct
from types import SimpleNamespace

from psycopg import pq

from producers.cdc._postgres.pgoutput import ReplicationStream
from producers.cdc._postgres.types import column_for

_COLUMNS = [(b"id", 23, -1), (b"price", 1700, (6 << 16 | 2) + 4), (b"day", 1082, -1), (b"note", 25, -1)]
_RELATION = struct.pack(">I", 7)


def _data(tag, *parts):
    return b"w" + bytes(24) + tag + b"".join(parts)


def _row(key):
    texts = b"".join(b"t" + struct.pack(">I", len(text)) + text for text in (key, b"1.25", b"2024-02-29"))
    return struct.pack(">H", len(_COLUMNS)) + texts + b"u"


INSERT = _data(b"I", _RELATION, b"N", _row(b"1"))
MESSAGES = (
    _data(b"B", struct.pack(">QqI", 100, 0, 1)),
    _data(
        b"R",
        _RELATION + b"public\0items\0d" + struct.pack(">H", len(_COLUMNS)),
        *(b"\0" + name + b"\0" + struct.pack(">Ii", *kind) for name, *kind in _COLUMNS),
    ),
    INSERT,
    _data(b"U", _RELATION, b"K", _row(b"1"), b"N", _row(b"2")),
    _data(b"D", _RELATION, b"K", _row(b"2")),
    _data(b"T", struct.pack(">IB", 1, 0), _RELATION),
    _data(b"C", struct.pack(">BQQq", 0, 100, 101, 0)),
    b"k" + struct.pack(">Qq?", 102, 0, True),
)


def fail_with(state, monkeypatch):
    """Start a stream that the server refuses with this SQLSTATE."""
    result = SimpleNamespace(status=pq.ExecStatus.FATAL_ERROR, error_field=lambda _: state)
    monkeypatch.setattr(pq, "error_message", lambda _: "refused")
    ReplicationStream(
        SimpleNamespace(pgconn=SimpleNamespace(exec_=lambda _: result)), "slot", (0, 0), column_for
    )


def entries_of(messages):
    end = 2**64 - 1
    waiting = iter([*messages, _data(b"C", struct.pack(">BQQq", 0, end, end, 0))])
    libpq = SimpleNamespace(
        exec_=lambda _: SimpleNamespace(status=pq.ExecStatus.COPY_BOTH),
        get_copy_data=lambda _: (1, next(waiting)),
        put_copy_data=lambda _: None,
        flush=lambda: None,
    )
    return list(ReplicationStream(SimpleNamespace(pgconn=libpq), "slot", (0, 0), column_for).entries(end))
