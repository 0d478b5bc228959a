"""A table's journal: which entries count, that they stay until they are cut, and that there are never too many.

An entry is genuine if it is the first to appear in the slot after the last commit. Any other is a stray.
A barrier's entry is no commit: its snapshot is, whoever creates it.
"""

import re

from queue_tables.core.commit import cuts
from queue_tables.core.metadata.journal_entries import Slot, decode_entry
from tests.simulation.checker.violation import require

ENTRY = re.compile(r"queue/journal/\w+/(\d+)-(\d+)")


class JournalCheck:
    def __init__(self, history, note):
        self._history, self._note = history, note
        self._stored = {}  # by slot, the path and the content of the last genuine entry
        self._authors = {}  # by the content of a barrier's snapshot, the process that made it

    def published(self, path, data, process):
        """The new commit, or None for a stray or a barrier."""
        history, slot = self._history, _slot_of(path)
        if slot < self._next_slot():
            self._note("trimmed entry created again")
            return None
        require(slot == self._next_slot(), "The journal has no hole", slot)
        most_entries = max(cuts.MAX_ENTRIES, cuts.MAX_REMOTE_ENTRIES)
        is_near = slot.snapshot_id - history.head.id <= cuts.MAX_UNCUT_SNAPSHOTS + 1
        require(is_near and slot.number <= most_entries, "The journal is bounded", slot, history.head.id)
        schema, entry = history.versions[-1].schema, decode_entry(slot, data, path)
        require(
            schema.options.get("queue.journal") == "true", "Only a table with a journal has entries", slot
        )
        content, self._stored[slot] = entry.content, (path, data)
        if content.barrier is not None:
            self._authors[content.barrier.to_json()] = process
            return None
        self._note("entry" if content.changes.entries else "seal", history.definition.name, slot.name)
        if slot.snapshot_id > history.head.id + 1:
            self._note("entry ahead of a cut")
        key = (content.writer, content.sequence) if content.changes.entries else ()
        return history.add_commit(
            slot.snapshot_id, key, content.time_ms, content.watermark_ms, schema, entry, path
        )

    def author_of(self, snapshot_data, publisher):
        author = self._authors.get(snapshot_data, publisher)
        if author is not publisher:
            self._note("barrier finished by another")
        return author

    def check_cut(self, version):
        """The model checks its rows."""
        snapshot, last = version.snapshot, version.commit
        require(last.entry.content.is_last, "A cut follows a seal", snapshot.id)
        found = snapshot.commit_kind, snapshot.time_ms, snapshot.watermark, version.schema
        is_same = found == ("APPEND", last.time_ms, last.watermark, last.schema)
        require(is_same, "A cut appends, and changes nothing else", snapshot.id, found[:3], last)
        self._note("cut", self._history.definition.name, snapshot.id)

    def check_closed(self, writer_id):
        uncut = [commit for commit in self._history.uncut if writer_id in commit.key]
        require(not uncut, "A producer that has closed leaves its rows in snapshots", uncut)

    def deleted(self, path):
        slot = _slot_of(path)
        require(
            self._history.has_durable(slot.snapshot_id), "An entry stays until its snapshot is durable", slot
        )
        self._note("entry trimmed")

    def after_power_cut(self):
        """Call it once the lost snapshots have been forgotten."""
        history = self._history
        for commit in history.uncut:
            path, data = self._stored[commit.entry.slot]
            if history.peek(path) is None:
                history.lose_commits(commit)
                self._note("unsynced entry lost")
                break
            require(history.peek(path) == data, "An entry is durable", path)
        for slot in [slot for slot in self._stored if slot > self._next_slot()]:
            require(history.peek(self._stored.pop(slot)[0]) is None, "The journal has no hole", slot)

    def _next_slot(self):
        last = self._history.commits[-1]
        if last.entry is None or last.entry.content.is_last or not self._history.uncut:
            return Slot(last.snapshot_id + 1, 1)
        return Slot(last.snapshot_id, last.entry.slot.number + 1)


def _slot_of(path):
    return Slot(*map(int, ENTRY.fullmatch(path).groups()))
