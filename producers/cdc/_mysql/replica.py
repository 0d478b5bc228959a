"""Asking MySQL for its binary log, as a replica does.

PyMySQL has no public call for a replica's commands, and under TLS only it can read its socket. So this module,
and no other, uses its undocumented packet layer.
"""

import secrets
import struct
from collections.abc import Iterator
from typing import Any

from pymysql.constants import COMMAND

from queue_tables.engine import undocumented_part_of


def dump_packets(connection: Any, file: str, offset: int) -> Iterator[bytes]:
    """The log's packets from there on, each a zero byte and an event, until the server ends the stream."""
    server_id = 2**30 + secrets.randbelow(2**30)  # the server drops a replica whose id another takes
    request = struct.pack("<IHI", offset, 0, server_id) + file.encode()
    with undocumented_part_of("pymysql"):
        connection._execute_command(COMMAND.COM_BINLOG_DUMP, request)
        while (packet := connection._read_packet().get_all_data())[0] == 0:
            yield packet
