"""A bounded cache for things that never change once written."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

from queue_tables.forks import Lock

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Cache(Generic[K, V]):
    """A thread-safe cache that drops the least recently used values once their weights pass its capacity."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._values: OrderedDict[K, tuple[V, int]] = OrderedDict()
        self._lock = Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._values:
                return None
            self._values.move_to_end(key)
            return self._values[key][0]

    def put(self, key: K, value: V, weight: int = 1) -> V:
        with self._lock:
            if key not in self._values:
                self._values[key] = value, weight
                self._room -= weight
            while self._room < 0 and len(self._values) > 1:
                self._room += self._values.popitem(last=False)[1][1]
        return value
