import os
from unittest.mock import patch

import pytest

import spark_source
from tests.spark_source.driving import QUICK_JVM, linked_spark_home


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """One JVM for all the tests. It tries each task twice, and its time zone is far from UTC."""
    config = {"spark.sql.session.timeZone": "Asia/Kathmandu", "spark.sql.shuffle.partitions": 2}
    # Without `python`, workers import the installed PySpark. Otherwise each one compiles it anew from a zip file.
    home = linked_spark_home(tmp_path_factory.mktemp("spark"), "bin", "jars")
    with patch.dict(os.environ, QUICK_JVM, SPARK_HOME=home):
        session = spark_source.session(master="local[2,2]", config=config)
    yield session
    session.stop()


@pytest.fixture
def events(catalog):
    """Merged only when a test says so."""
    return catalog.create_table(
        "events", {"id": int, "user": str}, buckets=4, bucket_key="user", options={"write-only": True}
    )


@pytest.fixture
def checkpoint(tmp_path):
    return tmp_path / "checkpoint"
