"""Ways to hand bytes to the reader."""

import io

import pyarrow as pa
import pyarrow.parquet as pq

from producers.files import ReadOptions, open_records


class Trickle(io.RawIOBase):
    """A stream that cannot seek and gives a few bytes at a time, so every boundary falls somewhere."""

    def __init__(self, data, step):
        self._data, self._step = io.BytesIO(data), step

    def read(self, size=-1):
        return self._data.read(min(size, self._step))


def read(data, schema=None, notices=None, step=None, **options):
    data = data.encode() if isinstance(data, str) else data
    with open_records(
        Trickle(data, step) if step else io.BytesIO(data),
        schema=None if schema is None else pa.schema(schema),
        read_options=ReadOptions(**options),
        on_notice=None if notices is None else notices.append,
    ) as records:
        table = records.read_all()
    table.validate(full=True)
    return table


def read_column(cells, type_=None, **options):
    """Read the cells as column `v` of a CSV file."""
    mark = options.get("delimiter", ",")
    text = f"n{mark}v\n" + "".join(f'1{mark}"{cell}"\n' for cell in cells)
    return read(text, type_ and {"n": pa.int8(), "v": type_}, **options)["v"]


def parquet_bytes(table):
    buffer = io.BytesIO()
    pq.write_table(table, buffer)
    return buffer.getvalue()


def stored(catalog, column="id", table="t"):
    return catalog.table(table).read()[column].to_pylist()
