"""Makes Spark find the `queue_tables` format: it imports every top-level module named `pyspark_*`.

If one such module fails to import, Spark drops all the sources that it would have found this way. So with a
PySpark that is too old, or a missing dependency, the failure is put off until the format is used.
"""

from collections.abc import MutableMapping

from pyspark.sql.datasource import DataSource

DefaultSource: type[DataSource]

try:
    from spark_source._source import QueueTablesSource
except ImportError as error:
    _cause = str(error)

    class UnavailableSource(DataSource):
        def __init__(self, options: MutableMapping[str, str]) -> None:
            raise ImportError(
                f"The queue_tables format cannot be loaded: {_cause}. It needs PySpark 4.2 or newer. With the "
                "Python of Spark's workers, run: pip install 'queue-tables[spark]'"
            )

        @classmethod
        def name(cls) -> str:
            return "queue_tables"

    DefaultSource = UnavailableSource
else:
    DefaultSource = QueueTablesSource
