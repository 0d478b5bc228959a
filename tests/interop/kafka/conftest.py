import os
from pathlib import Path

import pytest

from queue_tables import Catalog
from tests.support import maven_tool
from tests.support.gateway import Gateway


@pytest.fixture(scope="session")
def served_catalog(tmp_path_factory):
    return Catalog(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def gateway(served_catalog):
    """One `qtab serve` for all these tests, so each uses topics and groups of its own."""
    with Gateway(served_catalog.location, "--kafka-port", "0") as served:
        yield served
    assert "Traceback" not in served.log


@pytest.fixture(scope="session")
def java_with_kafka():
    """The command that starts a JVM which has Kafka's jars."""
    java = Path(home, "bin", "java") if (home := os.environ.get("JAVA_HOME")) else "java"
    options = ["-Xmx256m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
    return [java, *options, "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-cp", maven_tool("kafka/*")]
