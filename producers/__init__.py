"""Sending records to a table from asyncio."""

from producers._acks import Ack, BatchAck, LastCommit
from producers._pending import PendingAck
from producers._producer import Producer

__all__ = ["Ack", "BatchAck", "LastCommit", "PendingAck", "Producer"]
