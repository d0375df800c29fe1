"""Persistent state: threads, files, batches and prompt-cache keys, in SQLite or, for several machines, PostgreSQL.

The database is opened, and SQLAlchemy is imported, only on first use.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from thinkbind.protocol.errors import ApiError

if TYPE_CHECKING:
    from thinkbind.storage.batches import BatchStore
    from thinkbind.storage.database import Database
    from thinkbind.storage.files import FileStore
    from thinkbind.storage.threads import ThreadStore

P = ParamSpec("P")
T = TypeVar("T")

DEFAULT_CAPACITY = 2 * 2**30


class Storage:
    """Creates the stores of one database on first use, and runs their blocking operations."""

    def __init__(self, location: str | Path, capacity: int = DEFAULT_CAPACITY) -> None:
        """Use the database URL or SQLite file at `location`, and store at most `capacity` bytes in it."""
        self._location = location
        self._capacity = capacity

    async def run_in_thread(self, operation: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call the blocking `operation` in a worker thread, and return its result."""
        return await asyncio.to_thread(operation, *args, **kwargs)

    @cached_property
    def database(self) -> Database:
        """The database that all stores share."""
        from thinkbind.storage.database import Database

        return Database(self._location, self._capacity)

    @cached_property
    def threads(self) -> ThreadStore:
        """The store of conversation threads."""
        from thinkbind.storage.threads import ThreadStore

        return ThreadStore(self.database)

    @cached_property
    def files(self) -> FileStore:
        """The store of uploaded files."""
        from thinkbind.storage.files import FileStore

        return FileStore(self.database)

    @cached_property
    def batches(self) -> BatchStore:
        """The store of message batches."""
        from thinkbind.storage.batches import BatchStore

        return BatchStore(self.database)

    async def touch_prefixes(self, lookup_keys: list[bytes], ttl_by_key: dict[bytes, float]) -> set[bytes]:
        """Implement `PrefixStore.touch_prefixes` for all servers that share this database."""
        from thinkbind.storage.prefixes import touch_prefixes

        try:
            return await self.run_in_thread(touch_prefixes, self.database, lookup_keys, ttl_by_key)
        except ApiError:  # an unavailable database counts as a cache miss, and must not fail the request
            return set()

    def close(self) -> None:
        """Close the database connections, if any were opened."""
        if "database" in vars(self):
            self.database.close()
