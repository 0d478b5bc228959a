"""Load users' CSV, JSON and Parquet files into tables, or read them as Arrow batches.

Invariant: a value arrives as the file meant it, or reading stops with a message that says where and why.
"""

from producers.files._load.loader import FileLoader
from producers.files._load.run import LoadResult
from producers.files._read.reader import Records, open_records
from producers.parsing.options import ReadOptions

__all__ = ["FileLoader", "LoadResult", "ReadOptions", "Records", "open_records"]
