"""Syncing a database: choosing the driver, and going on after a lost connection."""

import logging
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from functools import partial

from producers._address import Address
from producers._ingest.target import Create
from producers.cdc._model.errors import SourceUnavailableError
from producers.cdc._model.source import Source, StoppedError
from producers.cdc._sync.followed_tables import SyncPlan, storable_name
from producers.cdc._sync.session import SyncSession
from queue_tables import Catalog, InvalidArgumentError, MissingDependencyError, NotFoundError
from queue_tables.engine import arguments

_EXAMPLE = "postgresql://user@host:5432/shop, mysql://user@host/shop or mongodb://user@host/shop"
RECONNECT_SECONDS = 300.0
STEADY_SECONDS = 60.0  # a connection that works for this long ends an outage
_LONGEST_PAUSE_SECONDS = 10.0

_logger = logging.getLogger("queue_tables")


@dataclass(frozen=True)
class Synced:
    """What one call of `sync` did to a table: rows that a copy wrote, and changes that the log brought."""

    table: str
    source_table: str
    copied_rows: int
    changes: int


def sync(
    catalog: Catalog,
    url: str,
    tables: str | Iterable[str] = (),
    *,
    database: str | None = None,
    follow: bool = True,
    recopy: bool = False,
    slot: str | None = None,
    chunk_rows: int = 50_000,
    create: Create | None = None,
    should_stop: Callable[[], bool] = lambda: False,
    on_notice: Callable[[str], None] = _logger.info,
) -> list[Synced]:
    """Keep primary-key tables equal to those of a MySQL, PostgreSQL or MongoDB database, until `should_stop`.

    Killed at any point and called again, it neither loses nor repeats a change.

    - `tables` are names, or patterns such as `order_*`; by default all, including those created later.
    - `database` receives them; by default it is named like the source's.
    - `follow=False` returns once the tables have caught up.
    - `recopy` forgets the stored positions, and compares every row with the source.
    - `slot` names PostgreSQL's replication slot and publication.
    - `create` makes a missing table from its name, columns and key, with the buckets and options that you want.
    """
    if not isinstance(catalog, Catalog):
        raise InvalidArgumentError(f"`catalog` must be a Catalog, not {catalog!r:.80}.")
    arguments.check_type("slot", slot, str, "text")
    arguments.check_flags(follow=follow, recopy=recopy)
    arguments.check_functions(create=create)
    arguments.check_required_functions(should_stop=should_stop, on_notice=on_notice)
    address = Address.parse(url, _EXAMPLE)
    plan = SyncPlan(
        catalog,
        storable_name(address.name)
        if database is None
        else arguments.checked_name("database name", database),
        list(arguments.checked_names("tables", tables)),
        create,
        arguments.checked_integer("chunk_rows", chunk_rows, 1),
        recopy,
        on_notice,
        should_stop,
    )
    return sync_from(partial(_new_source, address, plan, slot), plan, follow=follow)


def sync_from(new_source: Callable[[], Source], plan: SyncPlan, *, follow: bool) -> list[Synced]:
    """Run a sync, with a source from `new_source` for each connection."""
    copied, changes, outage = Counter[str](), Counter[str](), _Outage()
    with suppress(StoppedError), ExitStack() as ending:
        ending.callback(plan.finish)
        while True:
            source = new_source()
            session = SyncSession(source, plan)
            try:
                _run(source, session, follow)
                break
            except SourceUnavailableError as error:
                outage.note_failure(has_progressed=session.has_progressed)
                if not plan.has_started or outage.seconds > RECONNECT_SECONDS:
                    raise
                _logger.warning("%s The sync will connect again.", error)
            except NotFoundError:
                if not plan.forget_dropped():
                    raise
            finally:
                for name, follower in session.followers.items():
                    copied[name] += follower.copied_rows
                    changes[name] += follower.changes
            _pause(plan, outage.pause_seconds)
    return [Synced(one.name, name, copied[name], changes[name]) for name, one in sorted(plan.targets.items())]


@dataclass
class _Outage:
    """A series of failed connections: how long it has lasted, and how long to wait before the next.

    Time alone does not end it, as a lasting error may take minutes to show on each connection. And one connection
    counts for `STEADY_SECONDS` at most, so that one which was lost after a long wait is still tried again.
    """

    seconds: float = 0.0
    pause_seconds: float = 0.0
    failed_at: float | None = None

    def note_failure(self, *, has_progressed: bool) -> None:
        now = time.monotonic()
        if self.failed_at is None or (has_progressed and now - self.failed_at > STEADY_SECONDS):
            self.seconds, self.pause_seconds = 0.0, 0.1
        else:
            self.seconds += min(now - self.failed_at, STEADY_SECONDS)
        self.failed_at, self.pause_seconds = now, min(2 * self.pause_seconds, _LONGEST_PAUSE_SECONDS)


def _run(source: Source, session: SyncSession, follow: bool) -> None:
    with closing(source):
        try:
            return session.run(follow=follow)
        except source.driver_errors as error:
            explained = source.explain(error)
    raise explained  # outside the handler, as the driver's error may hold the password


def _pause(plan: SyncPlan, seconds: float) -> None:
    end = time.monotonic() + seconds
    while not plan.should_stop():
        if (left := end - time.monotonic()) <= 0:
            return
        time.sleep(min(left, 0.1))
    raise StoppedError


def _new_source(address: Address, plan: SyncPlan, slot: str | None) -> Source:
    common = address, plan.notify, partial(_pause, plan)
    try:  # the drivers are optional
        if address.scheme in ("postgresql", "postgres"):
            from producers.cdc._postgres.source import Postgres

            place = f"{plan.catalog.location} {plan.database} {address.name}"
            return Postgres(*common, slot or f"qtab_{zlib.crc32(place.encode()):08x}")
        if slot is not None:
            raise InvalidArgumentError("Only PostgreSQL has replication slots. Leave out `slot`.")
        if address.scheme == "mysql":
            from producers.cdc._mysql.source import MySql

            return MySql(*common)
        if address.scheme in ("mongodb", "mongodb+srv"):
            from producers.cdc._mongodb.source import MongoDb

            return MongoDb(*common)
    except ImportError as error:
        raise MissingDependencyError.for_extra("Syncing a database", "cdc", error) from error
    raise InvalidArgumentError(f"A {address.scheme}:// source cannot be synced. Use a URL like {_EXAMPLE}.")
