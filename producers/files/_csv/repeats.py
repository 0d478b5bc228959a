"""Find the header again among the rows, as in files that were joined with `cat`."""

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from producers.files._csv.rows import Cells, CsvHeader
from producers.parsing.errors import Lines, Notify, bad_record
from producers.parsing.options import ReadOptions

_BYTE_ORDER_MARK = "\ufeff"  # of the file that follows


def without_repeated_headers(
    batches: Iterator[Cells], header: CsvHeader, options: ReadOptions, notify: Notify
) -> Iterator[Cells]:
    named = {position: name.casefold() for position, name in enumerate(header.names) if name}
    cases = {case(name) for name in header.names if name for case in (str, str.lower, str.upper, str.title)}
    forms = ("{}", _BYTE_ORDER_MARK + "{}", _BYTE_ORDER_MARK + '"{}"')
    spellings = pa.array([form.format(name) for name in cases for form in forms], pa.string())
    starts = np.zeros(256, bool)
    starts[[text.encode()[0] for text in spellings.to_pylist()]] = True
    keep_flag = f"--skip-rows {header.line - 1}"
    for cells in batches:
        rows, repeats = _starting_with(cells.columns[min(named)], starts) if named else np.arange(0), []
        for position in named:
            if len(rows):
                is_name = pc.is_in(cells.columns[position].take(rows), spellings)
                rows = rows[pc.indices_nonzero(is_name).to_numpy()]
        for row in rows:
            written = [cells.columns[position][row].as_py() for position in named]
            found = [text.removeprefix(_BYTE_ORDER_MARK).strip('"').casefold() for text in written]
            if sorted(found) != sorted(named.values()):
                continue
            # In a single column the name may well be a value, and --skip-rows says where the header is.
            may_be_value = len(named) == 1 and not written[0].startswith(_BYTE_ORDER_MARK)
            if may_be_value or options.skip_rows is not None:
                notify("A row that repeats the header is read as a record. If it is none, remove it.")
            elif found == list(named.values()):
                repeats.append(row)
                notify(f"Rows that repeat the header are skipped. To keep them, pass {keep_flag}.")
            else:
                raise bad_record(
                    cells.lines[row],
                    "repeats the header in another order. Load joined files one by one, "
                    f"or pass {keep_flag} if it is a record.",
                )
        yield cells.take(np.delete(np.arange(len(cells.lines)), repeats)) if repeats else cells


def _starting_with(texts: pa.Array, starts: npt.NDArray[np.bool_]) -> Lines:
    """The rows whose first byte is one of these, and perhaps empty ones. Far cheaper than comparing texts."""
    _, offsets, data = texts.buffers()
    if data is None or not data.size:
        return np.arange(0)
    firsts = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts)]
    return np.flatnonzero(starts.take(np.frombuffer(data, np.uint8).take(firsts, mode="clip")))
