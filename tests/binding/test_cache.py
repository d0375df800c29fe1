"""Eviction order and size accounting of `Cache`."""

import gc
import math
import weakref

import pytest

from thinkbind.cache import Cache


class Key:
    """A key that is hashed by identity."""


@pytest.mark.parametrize("get_size", [None, len])
def test_overwriting_a_key_evicts_nothing(get_size):
    cache = Cache(2, get_size)
    cache.put("first", "a")
    for value in "bcdefgh":
        cache.put("second", value)
    assert cache.values() == ["a", "h"]


def test_overwriting_a_key_replaces_its_size():
    cache = Cache(10, len)
    cache.put("first", "a" * 9)
    cache.put("first", "a")
    cache.put("second", "b" * 9)
    assert cache.values() == ["a", "b" * 9]
    cache.put("second", "b" * 10)
    assert cache.values() == ["b" * 10]


def test_the_least_recently_used_entry_is_evicted():
    cache = Cache(3)
    for key in "abc":
        cache.put(key, key)
    assert cache.get("a") == "a"
    cache.put("d", "d")
    assert cache.get("b") is None
    assert cache.values() == ["c", "a", "d"]


@pytest.mark.parametrize(("capacity", "get_size"), [(4, len), (0, len), (0, None)])
def test_an_entry_larger_than_the_capacity_is_stored_alone(capacity, get_size):
    cache = Cache(capacity, get_size)
    cache.put("small", "a")
    assert cache.put("large", "b" * 5) == "b" * 5
    assert cache.values() == ["b" * 5]


def test_an_infinite_capacity_keeps_every_entry_until_clear():
    cache = Cache(math.inf, lambda value: 2**30)
    keys = [Key() for _ in range(10_000)]
    for index, key in enumerate(keys):
        cache.put(key, index)
    assert [cache.get(key) for key in keys] == list(range(10_000))
    cache.clear()
    assert cache.values() == []


def test_entries_are_freed_without_the_garbage_collector():
    cache = Cache(1, len)
    references = weakref.WeakSet()
    gc.disable()
    try:
        for _ in range(2):
            references.add(key := Key())
            cache.put(key, [key])
        assert list(references) == [key]
        del cache, key
        assert not references
    finally:
        gc.enable()
