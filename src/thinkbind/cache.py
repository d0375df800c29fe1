"""A least-recently-used cache, bounded by entry count or by total size."""

import sys
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachebox import LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Cache(Generic[K, V]):
    """Maps keys to values, and evicts the least recently used entries when their total size exceeds `capacity`.

    `get_size` returns the size of a value; without it, each entry has size 1. `capacity` may be `math.inf`.
    The newest entry is always stored: if it exceeds `capacity` by itself, it evicts all the others.
    """

    __slots__ = ("_entries", "get")

    def __init__(self, capacity: float, get_size: Callable[[V], int] | None = None) -> None:
        max_size = int(min(max(capacity, 1), sys.maxsize))  # `LRUCache` treats 0 as unbounded
        get_entry_size = (lambda _, value: min(get_size(value), max_size)) if get_size else None
        self._entries: LRUCache[K, V] = LRUCache(max_size, getsizeof=get_entry_size)
        # Returns the value for a key and marks it as most recently used, or returns None.
        self.get: Callable[[K], V | None] = self._entries.get

    def put(self, key: K, value: V) -> V:
        """Store `value` under `key`, replacing any previous value, and return `value`."""
        self._entries[key] = value
        return value

    def values(self) -> list[V]:
        """Return all values, least recently used first."""
        return list(self._entries.values())

    def clear(self) -> None:
        """Remove all entries."""
        self._entries.clear()
