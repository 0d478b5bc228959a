"""Giving a commit's change records the envelopes of the records that caused them."""

import numpy as np
import pyarrow as pa

from queue_tables.core.datafiles.envelopes import ENVELOPE, is_enveloped
from queue_tables.keyed.keys import KeyCodec
from queue_tables.keyed.records import SEQUENCE, Sorted, column_numbers, take


class Envelopes:
    """The envelopes of some new records, which are set aside while `records` are merged."""

    def __init__(self, numbered: Sorted, codec: KeyCodec) -> None:
        self.records, self._codec, self._column = numbered, codec, None
        if is_enveloped(numbered.rows):
            rows = numbered.table()
            self.records = Sorted(rows.drop_columns(ENVELOPE.name), numbered.keys)
            self._column = rows[ENVELOPE.name]

    def added_to(self, changes: pa.Table, winners: Sorted | None = None) -> pa.Table:
        """A change has its record's sequence number, or else takes the envelope of its key's last record.

        One that retracts an older row has that row's number. So if each key's winning record is known, it counts.
        """
        if self._column is None or not len(changes):
            return changes
        keys, sequences = self.records.keys, self.records.numbers(SEQUENCE)
        changed, causes = self._codec.of_rows(changes), column_numbers(changes, SEQUENCE)
        if winners is not None:
            causes = winners.numbers(SEQUENCE)[np.searchsorted(winners.keys, changed)]
        own = causes - sequences[0]
        first, end = np.searchsorted(keys, changed, "left"), np.searchsorted(keys, changed, "right")
        positions = np.where((first <= own) & (own < end), own, end - 1)
        return changes.append_column(ENVELOPE, take(self._column, positions))
