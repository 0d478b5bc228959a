"""Tags: named snapshots that keep their files.

Invariant: a tag that exists is whole. Its snapshot is leased before a look at the expiry boundary, and until the
tag is written; clean-up reads the leases and then the tags, so it sees one or the other. A put to an
object store can land after its caller has given up, so there the lease of a failed put is left to lapse.

A lease lapses early if the clock jumps. So on a disk clean-up also respects the tag's temporary file, and the
creator checks the lease once more between writing that file and publishing it.
"""

from contextlib import suppress
from functools import partial

from queue_tables.arguments import is_name
from queue_tables.core.metadata.live_files import LiveFiles
from queue_tables.core.metadata.table_store import TableStore
from queue_tables.core.pins.snapshot_leases import SnapshotLease
from queue_tables.core.pins.tag_deletions import delete_if, wait_for_deleters
from queue_tables.errors import (
    AlreadyExistsError,
    CorruptFileError,
    DeadlineExceededError,
    InvalidArgumentError,
    NotFoundError,
)
from queue_tables.format.snapshot import Snapshot
from queue_tables.format.tag import Tag
from queue_tables.runtime import Deadline

TAG_FOLDER = "tag"
_PREFIX = "tag-"


def tag_path(name: str) -> str:
    return f"{TAG_FOLDER}/{_PREFIX}{name}"


def tag_names(store: TableStore) -> list[str]:
    return sorted(
        name.removeprefix(_PREFIX) for name in store.storage.names(TAG_FOLDER) if name.startswith(_PREFIX)
    )


def read_tags(store: TableStore) -> list[Tag]:
    """Oldest snapshot first."""
    tags = store.runtime.map(partial(read_tag, store), tag_names(store), store.storage.read_width)
    return sorted((tag for tag in tags if tag is not None), key=lambda tag: tag.snapshot.id)


def staged_snapshots(store: TableStore) -> list[Snapshot]:
    """The snapshots of the tags that are about to appear on a disk."""
    found = []
    for name in () if store.storage.remote else store.storage.names(TAG_FOLDER):
        if name.startswith(".") and (data := store.storage.read(f"{TAG_FOLDER}/{name}")):
            with suppress(CorruptFileError):  # it is half written, so its lease is still checked
                found.append(Snapshot.from_json(data, name))
    return found


def read_tag(store: TableStore, name: str) -> Tag | None:
    """`name` must come from a listing, or have been checked."""
    data = store.storage.read(tag_path(name))
    return None if data is None else Tag.from_json(name, data, store.storage.describe(tag_path(name)))


def require_tag(store: TableStore, name: str) -> Tag:
    store.snapshots.refresh()  # raises if the table has gone
    names = tag_names(store)
    if name not in names or (tag := read_tag(store, name)) is None:
        known = f"Its last tags by name are {', '.join(names[-5:])}." if names else "It has none."
        raise NotFoundError(f"Table {store.name} has no tag {name!r:.80}. {known}")
    return tag


def create_tag(store: TableStore, name: str, snapshot: Snapshot, lifetime_ms: int | None) -> None:
    """Raises NotFoundError if the snapshot has expired."""
    is_valid = isinstance(name, str) and name == name.strip() and is_name(name.replace(" ", "_"))
    if not is_valid or name.isdecimal():
        raise InvalidArgumentError(
            f"{name!r:.80} is not a valid tag name. Use up to 200 letters, digits, spaces, '_', '-' and '.', but "
            "not only digits, which name a snapshot."
        )
    tag, path = Tag(name, snapshot, store.runtime.now_ms(), lifetime_ms), tag_path(name)
    taken = AlreadyExistsError(f"Table {store.name} has a tag {name!r}. Delete it, or choose another name.")
    store.storage.check_spelling(path)
    if store.storage.read(path) is not None:
        raise taken
    data, deadline = tag.to_json(), Deadline(store.runtime)
    lease, may_yet_land = SnapshotLease(store, LiveFiles(snapshot), may_move_on=False), False
    stalled = DeadlineExceededError(f"Creating tag {name!r} stalled for too long to be safe. Try again.")

    def check_lease() -> None:
        if lease.has_lapsed():
            store.schemas.check_identity()  # a drop takes the lease too
            raise stalled

    try:
        store.snapshots.require(snapshot.id)
        wait_for_deleters(store, path, deadline)  # so that giving up usually leaves nothing
        while True:
            may_yet_land = store.storage.remote
            if not store.storage.create(path, data, check_lease):
                raise taken
            may_yet_land = False
            if store.storage.remote and lease.has_lapsed():
                delete_if(store, path, lambda: store.storage.read(path) == data)
                store.schemas.check_identity()
                raise stalled
            wait_for_deleters(store, path, deadline)
            if store.storage.read(path) == data:
                return
    finally:
        if not may_yet_land:
            lease.release()
