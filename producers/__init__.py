"""Sending records to a table from asyncio."""

from producers._acks import Ack, BatchAck, LastCommit, PendingAck
from producers._producer import Producer

__all__ = ["Ack", "BatchAck", "LastCommit", "PendingAck", "Producer"]
