"""Creating tags by the clock or the watermark, and deleting tags with the files that only they kept."""

from contextlib import suppress
from functools import partial

from queue_tables.arguments import checked_integer
from queue_tables.core.metadata.table_store import Log
from queue_tables.core.pins.tag_deletions import delete_if
from queue_tables.core.pins.tag_lifetimes import TagLifetimes, lifetime_path
from queue_tables.core.pins.tags import (
    TAG_FOLDER,
    create_tag,
    read_tag,
    read_tags,
    require_tag,
    tag_names,
    tag_path,
)
from queue_tables.core.read.search import surviving_expiry
from queue_tables.errors import AlreadyExistsError, CorruptFileError, MissingFileError, NotFoundError
from queue_tables.format.snapshot import Snapshot
from queue_tables.format.tag import Tag
from queue_tables.maintenance.references import held_and_tagged_paths, paths_in_use
from queue_tables.maintenance.tag_periods import Periods, last_ended_as_stored


def tag_snapshot(log: Log, name: str, snapshot_id: int | None, lifetime_ms: int | None) -> int:
    """Tag a snapshot, or the latest, and return its id."""
    if snapshot_id is not None:
        create_tag(log, name, log.snapshots.require(checked_integer("snapshot", snapshot_id, 1)), lifetime_ms)
        return snapshot_id
    while head := log.snapshots.refresh():
        if not head.id:
            raise NotFoundError(f"Table {log.name} has no snapshot to tag yet. Write to it first.")
        with suppress(NotFoundError):  # it expired as soon as it had a successor
            create_tag(log, name, head, lifetime_ms)
            break
    return head.id


def delete_tag(log: Log, name: str) -> None:
    """A damaged tag can be deleted too. What it kept is then left to orphan clean-up."""
    try:
        _delete(log, require_tag(log, name))
    except CorruptFileError as error:
        if error.path != log.storage.describe(tag_path(name)):
            raise
        delete_if(log, tag_path(name), partial(_is_damaged, log, name))


def _is_damaged(log: Log, name: str) -> bool:
    try:
        read_tag(log, name)
    except CorruptFileError:
        return True
    return False


def _delete(log: Log, tag: Tag) -> None:
    """A file lives through consecutive snapshots, so the first that has not expired speaks for all the later."""
    paths: set[str] = set()
    with suppress(MissingFileError, CorruptFileError):
        paths = paths_in_use(log, [tag.snapshot])
    is_ours = delete_if(log, tag_path(tag.name), lambda: read_tag(log, tag.name) == tag)
    log.storage.sync(TAG_FOLDER)
    if not is_ours:  # someone else has deleted it, and frees its files
        return

    def unused() -> set[str]:
        while (earliest := _earliest(log)) is None:
            pass
        if tag.snapshot.id >= earliest.id:
            return set()  # expiry has yet to pass it
        return paths - paths_in_use(log, [earliest]) - held_and_tagged_paths(log)

    doomed = surviving_expiry(log, unused)
    log.snapshots.gate.sync()  # or a power cut could take back the boundary that we went by
    log.storage.discard([*sorted(doomed), *([] if tag.lifetime_ms is None else [lifetime_path(tag)])])


def delete_outlived_tags(log: Log) -> None:
    """Those past their lifetime, and the automatic ones beyond `tag.num-retained-max`."""
    if not (tags := read_tags(log)):
        return
    lifetimes, most = TagLifetimes(log), log.definition.options.max_automatic_tags
    surplus = Periods(log).ended_among([tag.name for tag in tags])[:-most] if most else []
    for tag in tags:
        if tag.name in surplus or lifetimes.is_outlived(tag):
            _delete(log, tag)


class AutomaticTags:
    """A period's tag goes on the first snapshot whose time, less the delay, is past the period's end.

    That takes the snapshot before it to tell, so this must run before each expiry.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        self._done_to = ""  # the name of the last period that has been seen to
        self._seen = ""  # the one that the head's stored time gave then, which a wrong clock makes another

    def is_due(self, head: Snapshot) -> bool:
        """Makes no request."""
        return last_ended_as_stored(self._log.definition.options, head) not in ("", self._seen)

    def create_due(self) -> bool:
        log, snapshots = self._log, self._log.snapshots
        if log.definition.options.tag_clock == "none" or not self.is_due(snapshots.refresh()):
            return False
        periods = Periods(log)
        names, low, head = periods.ended_among(tag_names(log)), snapshots.earliest_id(), periods.head
        while names and (tag := read_tag(log, names[-1])) and periods.is_premature(tag):
            _delete(log, tag)
            names.pop()
        done_to = max(["", *names, *periods.ended_among([self._done_to])])
        while (found := snapshots.first(partial(periods.is_past, done_to), low, head.id)) <= head.id:
            snapshot, before, low = snapshots.get(found), snapshots.get(found - 1), found + 1
            if snapshot is not None:
                done_to = periods.last_ended(snapshot)
                if found == 1 or (before is not None and periods.last_ended(before) < done_to):
                    with suppress(AlreadyExistsError, NotFoundError):  # another process came first
                        create_tag(log, done_to, snapshot, None)
        delete_outlived_tags(log)
        self._done_to, self._seen = periods.last_ended(head), last_ended_as_stored(periods.options, head)
        return True


def _earliest(log: Log) -> Snapshot | None:
    log.snapshots.refresh()
    return log.snapshots.get(log.snapshots.earliest_id())
