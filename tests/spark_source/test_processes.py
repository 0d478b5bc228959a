"""Drivers, executors and Pythons of their own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import spark_source
from queue_tables import Catalog, MissingDependencyError
from tests.spark_source.driving import (
    FORMAT,
    QUICK_JVM,
    WAIT_SECONDS,
    drain,
    keeps_each_users_order,
    linked_spark_home,
    read_stream,
    rows,
    rows_behind,
    stored_ids,
    wait_until,
)

pytestmark = pytest.mark.xdist_group("spark")


@contextmanager
def driver(script, arguments, folder, **variables):
    """Run a script as from a shell with no environment activated. It is killed along with its JVM."""
    folder.mkdir()
    environment = {name: os.environ[name] for name in ("HOME", "JAVA_HOME") if name in os.environ}
    path = [entry for entry in os.get_exec_path() if Path(entry) != Path(sys.executable).parent]
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name(script), *arguments],
        cwd=folder,
        env={**environment, **QUICK_JVM, "PATH": os.pathsep.join(path), **variables},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout


@pytest.mark.full
def test_each_row_is_stored_once_when_the_driver_is_killed(spark, catalog, events, checkpoint, tmp_path):
    events.write(rows(0, 2000))
    copy = catalog.create_table("copy", events.schema, buckets=2, bucket_key="user")
    arguments = [events.location, copy.location, checkpoint]
    variables = {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}

    with driver("copy_until_killed.py", arguments, tmp_path / "cwd", **variables) as process:
        wait_until(lambda: process.poll() is not None or copy.snapshots().num_rows >= 2)
    assert process.returncode == -signal.SIGKILL
    assert len(stored_ids(copy)) < 2000
    drain(read_stream(spark, events).writeStream.format(FORMAT), checkpoint, copy.location)

    assert stored_ids(copy) == list(range(2000))
    assert keeps_each_users_order(copy.read().to_pylist())
    copy.verify()


def test_separate_executors_read_write_and_merge_on_s3(s3_warehouse, checkpoint, tmp_path):
    catalog = Catalog(s3_warehouse.url, storage_options=s3_warehouse.storage_options)
    events = catalog.create_table("events", {"id": int, "user": str}, buckets=4, bucket_key="user")
    events.write(rows(0, 3000))
    arguments = [s3_warehouse.url, json.dumps(s3_warehouse.storage_options), checkpoint]

    home = linked_spark_home(tmp_path / "spark", "bin", "jars", "python")  # the cluster's workers write there

    with driver("copy_on_a_cluster.py", arguments, tmp_path / "cwd", SPARK_HOME=home) as process:
        merged, _ = process.communicate(timeout=WAIT_SECONDS)

    copy = catalog.table("copy")
    assert int(merged) > 1
    assert copy.files().num_rows == 1
    assert stored_ids(copy) == list(range(3000))
    assert keeps_each_users_order(copy.read().to_pylist())
    assert rows_behind(events) == 0
    assert list((tmp_path / "cwd").iterdir()) == []


def test_a_session_listens_only_on_loopback_and_has_no_ui(spark):
    assert spark.conf.get("spark.driver.bindAddress") == "127.0.0.1"
    assert spark.sparkContext.uiWebUrl is None
    assert spark_source.session() is spark


def test_a_missing_or_old_java_is_named_with_the_way_to_get_one(tmp_path, monkeypatch):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(MissingDependencyError, match=r"does not run.*apt install"):
        spark_source.session()

    java = tmp_path / "bin" / "java"
    java.parent.mkdir()
    java.write_text("#!/bin/sh\necho 'openjdk version \"1.8.0_402\"' >&2\n")
    java.chmod(0o755)
    with pytest.raises(MissingDependencyError, match="is version 8"):
        spark_source.session()


def test_without_pyspark_the_package_imports_and_says_how_to_get_it():
    output = python(
        "import sys; sys.modules['pyspark'] = None\n"
        "import queue_tables, spark_source\n"
        "try: spark_source.session()\n"
        "except queue_tables.MissingDependencyError as error: print(error)"
    )

    assert "pip install 'queue-tables[spark]'" in output


def test_a_missing_dependency_fails_our_format_and_not_sparks_search_for_others():
    output = python(
        "import sys; sys.modules['queue_tables'] = None\n"
        "from pyspark_queue_tables import DefaultSource\n"
        "try: DefaultSource({})\n"
        "except ImportError as error: print(DefaultSource.name(), error)"
    )

    assert output.startswith("queue_tables The queue_tables format cannot be loaded")
