"""Where a commit puts each of its rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from queue_tables.core.write.routing import Integers, Share
from queue_tables.format.manifest import BucketId


class Placement(NamedTuple):
    """The bucket and the offset of each row that was staged by `Stager.stage_table`."""

    bucket_ids: Sequence[BucketId]  # sorted
    bucket_of_row: Integers  # an index into `bucket_ids`
    offsets: Integers | None  # None in a primary-key table

    @classmethod
    def of(cls, shares: Sequence[Share], starts: Sequence[int] | None = None) -> "Placement":
        """`starts` has the offset of each share's first row."""
        bucket_ids, count = (
            sorted({share.bucket_id for share in shares}),
            sum(len(one.rows) for one in shares),
        )
        index_of = {bucket_id: index for index, bucket_id in enumerate(bucket_ids)}
        bucket_of_row = np.empty(count, np.int32)
        for bucket_id, rows in shares:
            bucket_of_row[rows] = index_of[bucket_id]
        if starts is None:
            return cls(bucket_ids, bucket_of_row, None)
        offsets = np.empty(count, np.int64)
        for (_, rows), start in zip(shares, starts, strict=True):
            offsets[rows] = np.arange(start, start + len(rows))
        return cls(bucket_ids, bucket_of_row, offsets)
