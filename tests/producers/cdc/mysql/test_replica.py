"""The binary log comes through an undocumented part of PyMySQL. An upgrade that changes it fails here."""

import pytest

from producers.cdc._mysql.binlog_events import FIRST_OFFSET, FORMAT_DESCRIPTION, ROTATE
from producers.cdc._mysql.replica import dump_packets
from queue_tables import MissingDependencyError

pytestmark = pytest.mark.xdist_group("my")


def test_the_log_begins_with_its_files_name_and_description(my):
    with my.server.connect(my.name) as connection, connection.cursor() as cursor:
        cursor.execute("SET @source_binlog_checksum = 'NONE'")
        cursor.execute("SHOW BINARY LOGS")
        file = cursor.fetchone()[0]
        packets = dump_packets(connection, file, FIRST_OFFSET)

        rotation, description = next(packets), next(packets)

    assert (rotation[5], description[5]) == (ROTATE, FORMAT_DESCRIPTION)
    assert rotation.endswith(file.encode())


def test_a_pymysql_that_has_changed_is_named_with_a_version_that_works():
    with pytest.raises(MissingDependencyError, match=r"has changed a part .* pip install pymysql=="):
        next(dump_packets(object(), "binlog.000001", FIRST_OFFSET))
