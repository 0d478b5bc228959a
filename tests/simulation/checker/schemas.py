"""Each schema is the one before it with one requested change, and an acknowledged change is among them."""

from dataclasses import dataclass

from queue_tables.format.schema import TableSchema
from tests.simulation.checker.violation import require


@dataclass
class Change:
    """`action` is add, rename, drop, widen, rescale, journal or upgrade.

    `value` is a type, a new name, a number of buckets, or whether the table is to have a journal.
    """

    action: str
    name: str | None = None
    value: object = None
    snapshot_id: int | None = None

    def applied_to(self, schema):
        columns, buckets, version, has_journal = _shape(schema)
        place = next((id_ for id_, (name, _) in columns.items() if name == self.name), None)
        match self.action:
            case "add":
                columns[schema.highest_field_id + 1] = self.name, self.value
            case "rename":
                columns[place] = self.value, columns[place][1]
            case "drop":
                del columns[place]
            case "widen":
                columns[place] = self.name, self.value
            case "rescale":
                buckets = self.value
            case "journal":
                has_journal = self.value
            case "upgrade" if version == 1:
                version, has_journal = 2, not schema.primary_keys
        return columns, buckets, version, has_journal


class SchemasCheck:
    def __init__(self, history, note):
        self._history, self._note = history, note
        self._changes = {}  # by process, the last that it has asked for
        self.acknowledged_id = 0  # the snapshot of the last change that was acknowledged

    def asking(self, process, change):
        self._changes[process] = change

    def committed(self, version):
        before = self._history.versions[version.snapshot.id - 1].schema
        require(version.snapshot.schema_id == before.id, "A commit knows the schema", version.snapshot.id)
        if version.schema is not before:
            change = self._changes[version.process]
            # If a power cut took its snapshot, the barrier's entry makes that same one again.
            require(change.snapshot_id in (None, version.snapshot.id), "A schema change is made once", change)
            is_exact = _shape(version.schema) == change.applied_to(before)
            require(is_exact and version.schema.id == before.id + 1, "A schema change loses no other", change)
            change.snapshot_id = version.snapshot.id
            self._note(f"schema change: {change.action}")

    def acknowledged(self, change, since_id):
        """`since_id` is the last snapshot that the caller can have counted on."""
        if change.snapshot_id is not None:
            self._history.reveal(change.snapshot_id)
            self.acknowledged_id = max(self.acknowledged_id, change.snapshot_id)
            return
        was_so = change.action in ("widen", "rescale", "journal", "upgrade") and any(
            (change.name is None or change.name in schema.field_ids)
            and change.applied_to(schema) == _shape(schema)
            for schema in self._history.schemas_since(since_id)
        )
        require(was_so, "An acknowledged schema change is stored", change)

    def refused(self, change):
        require(change.snapshot_id is None, "A refused schema change is not stored", change)

    def published(self, path, data):
        schema = TableSchema.from_json(data, path)
        announcing = [one.snapshot.id for one in self._history.versions if one.schema == schema]
        require(announcing, "A schema's file follows its snapshot", path)
        self._history.reveal(announcing[0])

    def check_reported(self, arrow_schema, since_id):
        reported = [(field.name, field.type) for field in arrow_schema]
        known = [
            [column for column in _shape(schema)[0].values() if column[0] != "_route"]
            for schema in self._history.schemas_since(since_id)
        ]
        require(reported in known, "A table shows every acknowledged schema change", reported, known)


def _shape(schema):
    columns = {column.id: (column.name, column.type.arrow) for column in schema.columns}
    buckets, version = schema.options.get("bucket", -1), schema.options["queue.format-version"]
    return columns, int(buckets), int(version), schema.options.get("queue.journal") == "true"
