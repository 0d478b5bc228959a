"""The current Java Paimon on one thread, in one JVM for all runs. It keeps its own time, and does not fsync."""

from functools import cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.rows import BUCKETS, SCHEMA, WrongRowsError, check_rows
from benchmarks.systems import Place
from tests.support.java_paimon import _java_command
from tests.support.reference_process import ReferenceProcess

_JVM_FLAGS = ["-Xms3g", "-Xmx3g", "-XX:+UseParallelGC"]  # for throughput; those of the tests are for starting


class JavaPaimon:
    def __init__(self, place: Place) -> None:
        self._folder = Path(place.location)

    def create(self, *, keyed: bool = False) -> None:
        self._call("create", keyed=keyed, buckets=BUCKETS)

    def time_writes(self, commits: list[pa.Table]) -> float:
        files = [str(self._folder / f"commit-{n}.tsv") for n in range(len(commits))]
        options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
        for rows, file in zip(commits, files, strict=True):
            csv.write_csv(rows, file, options)
        return self._call("time_writes", files=files)

    def time_checked_read(self, expected: pa.Table) -> float:
        """The timed read keeps no rows, so it is checked by a total, and a second read in full."""
        timed = self._call("time_read")
        parts = [expected["id"], pc.binary_length(expected["key"]), pc.binary_length(expected["payload"])]
        if timed["total"] != sum(pc.sum(part).as_py() for part in parts):
            raise WrongRowsError("The ids and lengths that Java read do not add up to those written.")
        check_rows(self.read(), expected)
        return timed["seconds"]

    def read(self) -> pa.Table:
        file = str(self._folder / "export.tsv")
        self._call("export", file=file)
        return csv.read_csv(
            file, csv.ReadOptions(column_names=SCHEMA.names), csv.ParseOptions(delimiter="\t")
        )

    def _call(self, command: str, **arguments: object) -> Any:
        return _jvm().call(command, self._folder / "default.db" / "rows", **arguments)


@cache
def _jvm() -> ReferenceProcess:
    java, *arguments = _java_command(is_current=True)
    class_path = arguments[arguments.index("-cp") + 1]
    source = Path(__file__).with_name("PaimonBenchmark.java")
    return ReferenceProcess([java, *_JVM_FLAGS, "-cp", class_path, source])
