"""Whether MySQL's sessions have turned logging off, according to the Performance Schema."""

import time

import pymysql

from producers.cdc._model.activity import LoggingSwitches
from producers.cdc._mysql.charsets import Query

_REST_FACTOR = 50  # the search reads every kind of statement that the server has seen
_UNAVAILABLE = (1044, 1142, 1143, 1146)  # the user may not read those tables, or the server has none
_SWITCHES = """
    SELECT UNIX_TIMESTAMP(), COALESCE(SUM(COUNT_STAR), 0)
    FROM performance_schema.events_statements_summary_by_digest
    WHERE LOWER(DIGEST_TEXT) LIKE 'set %sql_log_bin%'
"""
_UNLOGGED_THREADS = """
    SELECT THREAD_ID FROM performance_schema.variables_by_thread
    WHERE VARIABLE_NAME = 'sql_log_bin' AND VARIABLE_VALUE = 'OFF'
"""


class Sessions:
    """A throttled count of the sessions that turn logging off.

    The count only grows, so an old answer delays a comparison and loses none.
    """

    def __init__(self, query: Query) -> None:
        self._query = query
        self._switches = LoggingSwitches()
        self._threads: list[int] = []
        self._rests_until = 0.0

    def switches(self) -> LoggingSwitches:
        if (began_at := time.monotonic()) >= self._rests_until:
            try:
                self._switches = self._read()
            except pymysql.MySQLError as error:
                if not error.args or error.args[0] not in _UNAVAILABLE:
                    raise
            self._rests_until = began_at + _REST_FACTOR * (time.monotonic() - began_at)
        return self._switches

    def _read(self) -> LoggingSwitches:
        ((now, count),) = self._query(_SWITCHES)
        if count != self._switches.total:
            self._threads = [thread for (thread,) in self._query(_UNLOGGED_THREADS)]
        elif self._threads:  # asking every session costs a millisecond each
            still = self._query(f"{_UNLOGGED_THREADS} AND THREAD_ID IN %s", [self._threads])
            self._threads = [thread for (thread,) in still]
        return LoggingSwitches(int(count), bool(self._threads), int(now))
