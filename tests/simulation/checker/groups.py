"""One consumer ID's promises: who may move its position, how far, and what it protects."""

from dataclasses import replace

from queue_tables.core.groups.group_state import GroupState
from queue_tables.core.metadata.changes import InitialPosition
from tests.simulation.checker.violation import require


class GroupCheck:
    """The ID protects rows once any `join` has returned, and snapshots once its pin is stored as checked."""

    def __init__(self, name, table):
        self.name, self._table = name, table
        self._positions = [GroupState(is_deleted=True)]  # by version
        self._stored = {}  # their bytes
        self._is_protecting = False
        self._holders = {}  # by bucket and epoch
        self._offers = {}  # by bucket id and epoch, each offset that its holder has offered
        self._steps = {}  # by bucket id and offset, where members went next, by a row or a jump
        self._acknowledged = {}
        self.origin = {}  # where the ID began

    @property
    def position(self):
        return self._positions[-1]

    @property
    def pinned_id(self):
        return _established_pin(self.position)

    @property
    def is_caught_up(self):
        ends = self._table.model.ends()
        return self._is_protecting and all(self._offset(key) == end for key, end in ends.items())

    def joined(self):
        if not self._is_protecting:
            self._is_protecting, self.origin = True, dict(self.position.offsets)
            self.check_rows_are_kept()

    def release(self):
        """A user is about to reset or delete the ID."""
        self._is_protecting = False

    def saw(self, process, membership):
        """What a member was told. It may act on this, so it must be true and must last."""
        for lease in membership.epochs.items():
            require(self._holders.setdefault(lease, process) is process, "A lease has one holder", lease)
        for key, offset in self._table.forgetting.spelled_out(membership.offsets).items():
            require(offset <= self._offset(key), "A reported position is stored", self.name, key, offset)
            self._acknowledged[key] = max(offset, self._acknowledged.get(key, offset))

    def stepped(self, bucket_id, start, end):
        self._steps.setdefault((bucket_id, start), set()).add(end)

    def offered(self, offsets, epochs):
        for key, offset in offsets.items():
            self._offers.setdefault((key, epochs[key.bucket]), []).append(offset)

    def stored(self, version, data, process):
        if version < len(self._positions):
            self._table.note("old position created again")
            return
        require(version == len(self._positions), "Positions have no hole", self.name, version)
        before, after = self.position, GroupState.decode(data, self.name)
        after = replace(after, offsets=self._table.forgetting.spelled_out(after.offsets))
        self._positions.append(after)
        self._stored[version] = data
        if not after.is_deleted:
            self._check_pin(before, after)
        if before.is_deleted or after.is_deleted or after.generation != before.generation:
            return
        if before.unconfirmed and self._table.history.definition.is_keyed:
            if not after.unconfirmed and after.offsets != before.offsets:
                self._check_whole_state(after.offsets)
            return
        for key in sorted({*before.offsets, *after.offsets}):
            self._check_move(key, before, after, process)

    def after_power_cut(self):
        peek = self._table.history.peek
        while (version := len(self._positions) - 1) and peek(
            f"queue/consumers/{self.name}/{version}"
        ) is None:
            self._positions.pop()
        if version:
            stored = peek(f"queue/consumers/{self.name}/{version}")
            require(stored == self._stored[version], "A position is durable", self.name, version)
        require(version or not self._is_protecting, "A consumer ID is durable", self.name)
        for key, offset in self._acknowledged.items():
            require(self._offset(key) >= offset, "A committed position is durable", self.name, key, offset)

    def check_rows_are_kept(self):
        for key, start in self._table.model.starts().items() if self._is_protecting else ():
            require(start <= self._offset(key), "An ID protects its rows", self.name, key, start)

    def check_gone(self, bucket_id, offset):
        require(offset < self._offset(bucket_id), "An ID's rows are never gone", self.name, bucket_id, offset)

    def _check_pin(self, before, after):
        passed_id = after.next_snapshot - 1
        require(
            passed_id <= self._table.history.head.id, "A pin names no future snapshot", self.name, passed_id
        )
        if after.is_pin_lapsed and not before.is_pin_lapsed:
            history = self._table.history
            is_past_bound = history.head.id - passed_id > history.definition.options.max_pinned_snapshots
            require(is_past_bound, "A pin lapses only past its bound", self.name, passed_id)
            self._table.note("pin lapsed")
        if self._has_consumed(passed_id):
            return
        if (pin := _established_pin(before)) is not None and after.generation == before.generation:
            require(
                passed_id < pin, "An established pin passes only consumed snapshots", self.name, passed_id
            )
            return
        # A new pin gives way to an expiry that may not have seen it. Rows stay readable by offset.
        is_yielding = passed_id < self._table.expiry_marks["intent"]
        require(is_yielding, "A new pin gives way only to an announced expiry", self.name, passed_id)
        self._table.note("new pin gave way")

    def _has_consumed(self, snapshot_id):
        """A position within a state needs nothing from the snapshots before that one."""
        return all(
            initial.snapshot_id > snapshot_id
            if (initial := InitialPosition.of(self._offset(key)))
            else self._offset(key) >= end
            for key, end in self._table.model.ends(snapshot_id).items()
        )

    def _check_whole_state(self, offsets):
        initial = InitialPosition.of(min(offsets.values(), default=0))
        require(initial is not None, "A new ID starts with a whole state", self.name, offsets)
        start = InitialPosition(initial.snapshot_id, 0).offset
        is_whole = all(offsets.get(key) == start for key in self._table.model.ends(initial.snapshot_id))
        require(is_whole, "A new ID starts with a whole state", self.name, offsets)

    def _is_reached(self, key, old, new):
        reached = {old}
        while reached and new not in reached:
            reached = {end for start in reached for end in self._steps.get((key, start), ()) if end <= new}
        return bool(reached)

    def _check_move(self, key, before, after, process):
        old, new = before.offsets.get(key, 0), after.offsets.get(key, 0)
        require(new >= old, "A position never goes back", self.name, key, old, new)
        lease = before.leases.get(key.bucket)
        is_holder = lease is not None and self._holders.get((key.bucket, lease.epoch)) is process
        offers = self._offers.get((key, lease.epoch), []) if is_holder else []
        if offers and after.leases.get(key.bucket) != lease:
            require(new == offers[-1], "A planned move repeats nothing", self.name, key, new, offers)
        if new > old and not self._is_protecting:  # a new ID may step over what retention has just removed
            require(new <= self._table.model.starts().get(key, 0), "A new ID skips nothing", self.name, key)
        elif new > old:
            require(new in offers, "Only a lease's holder moves a position", self.name, key, process.name)
            require(self._is_reached(key, old, new), "A position passes only delivered rows", self.name, key)

    def _offset(self, bucket_id):
        return self.position.offsets.get(bucket_id, 0)


def _established_pin(position):
    is_established = position.pin == "snapshot" and not (position.is_deleted or position.is_pin_unchecked)
    return position.next_snapshot if is_established and not position.is_pin_lapsed else None
