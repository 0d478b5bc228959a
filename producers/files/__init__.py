"""Load users' CSV, JSON and Parquet files into tables, or read them as Arrow batches.

Invariant: a value arrives as the file meant it, or reading stops with a message that says where and why.
"""

from producers.files._load import LoadResult
from producers.files._loader import FileLoader
from producers.files._options import ReadOptions
from producers.files._reader import open_records
from producers.files._records import Records

__all__ = ["FileLoader", "LoadResult", "ReadOptions", "Records", "open_records"]
