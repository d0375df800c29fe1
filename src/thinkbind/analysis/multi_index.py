"""`MultiIndex`: a mapping from a key to several values, which stays small when most keys have one."""

from collections import OrderedDict
from itertools import islice
from typing import Generic, TypeVar

V = TypeVar("V")


class MultiIndex(Generic[V]):
    """Keeps the values of each key in the order in which they were added. Values must be hashable."""

    def __init__(self) -> None:
        self._single: dict[int, V] = {}
        self._multiple: dict[int, OrderedDict[V, None]] = {}

    def add(self, key: int, value: V) -> None:
        """Add `value` under `key`."""
        if key in self._multiple:
            self._multiple[key][value] = None
        elif (earlier := self._single.setdefault(key, value)) is not value:
            del self._single[key]
            self._multiple[key] = OrderedDict.fromkeys((earlier, value))

    def find(self, key: int, limit: int) -> list[V]:
        """Return the values of `key`: all, or the first and the last `limit`."""
        if key in self._single:
            return [self._single[key]]
        if (values := self._multiple.get(key)) is None:
            return []
        if len(values) <= 2 * limit:
            return list(values)
        return [*islice(values, limit), *islice(reversed(values), limit)]

    def move_to_end(self, key: int, value: V) -> None:
        """Make `value` the last value of `key`, if it is one."""
        if (values := self._multiple.get(key)) and value in values:
            values.move_to_end(value)

    def remove(self, key: int, value: V) -> None:
        """Remove `value` from `key`, if it is there."""
        if self._single.get(key) is value:
            del self._single[key]
        elif values := self._multiple.get(key):
            values.pop(value, None)
            if not values:
                del self._multiple[key]
