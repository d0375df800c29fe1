"""The keys of cached prompt prefixes."""

import time

import sqlalchemy as sql
from sqlalchemy.dialects import postgresql, sqlite

from thinkbind.storage.database import Database
from thinkbind.storage.schema import prefixes


def touch_prefixes(database: Database, lookup_keys: list[bytes], ttl_by_key: dict[bytes, float]) -> set[bytes]:
    """Return the unexpired keys among `lookup_keys`, then store each key of `ttl_by_key` for at least its TTL."""
    now = time.time()
    with database.begin_transaction() as connection:
        query = sql.select(prefixes.c.key).where(prefixes.c.key.in_(lookup_keys), prefixes.c.expires > now)
        cached_keys = set(connection.scalars(query))
        insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(prefixes)
        new_expiry = insert.excluded.expires
        upsert = insert.on_conflict_do_update(
            index_elements=["key"], set_={"expires": new_expiry}, where=prefixes.c.expires < new_expiry
        )
        if ttl_by_key:
            connection.execute(upsert, [{"key": key, "expires": now + ttl_by_key[key]} for key in sorted(ttl_by_key)])
    return cached_keys
