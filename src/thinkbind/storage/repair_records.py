"""The table of repair state. Rows are only inserted, and deleted a whole conversation at a time."""

from collections.abc import Sequence

import sqlalchemy as sql

from thinkbind.storage.database import Database
from thinkbind.storage.repair_record import RepairRecord
from thinkbind.storage.schema import repair_records as records

_DELETE_BATCH_SIZE = 20
_SELECT = sql.select(*(records.c[name] for name in RepairRecord._fields))
_SELECT_BY_KEYS = _SELECT.where(records.c.lookup_key.in_(sql.bindparam("keys", expanding=True)))
_SELECT_BY_CONVERSATION = _SELECT.where(records.c.conversation == sql.bindparam("conversation"))
_INSERT = sql.insert(records)


class RepairRecordTable:
    """The database operations on repair state. All methods block, and raise `ApiError` if the database fails."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def find_records(self, lookup_keys: Sequence[bytes]) -> list[RepairRecord]:
        """Return the records that have one of `lookup_keys`."""
        with self._database.begin_transaction(writing=False) as connection:
            return [RepairRecord(*row) for row in connection.execute(_SELECT_BY_KEYS, {"keys": lookup_keys})]

    def list_conversation(self, conversation: bytes) -> list[RepairRecord]:
        """Return all records of `conversation`."""
        with self._database.begin_transaction(writing=False) as connection:
            rows = connection.execute(_SELECT_BY_CONVERSATION, {"conversation": conversation})
            return [RepairRecord(*row) for row in rows]

    def add_records(self, new_records: Sequence[RepairRecord]) -> None:
        """Insert `new_records` in one transaction."""
        with self._database.begin_transaction() as connection:
            connection.execute(_INSERT, [{**record._asdict(), "size": record.size_bytes} for record in new_records])

    def evict_conversations(self, idle_since: float, max_bytes: int) -> None:
        """Delete the conversations with no record after `idle_since`, and the oldest ones beyond `max_bytes`."""
        last_used = sql.func.max(records.c.created)
        newer_bytes = sql.func.sum(sql.func.sum(records.c.size)).over(order_by=last_used.desc())
        usage = (
            sql.select(records.c.conversation, last_used.label("last_used"), newer_bytes.label("newer_bytes"))
            .group_by(records.c.conversation)
            .subquery()
        )
        query = sql.select(usage.c.conversation).where(
            (usage.c.last_used < idle_since) | (usage.c.newer_bytes > max_bytes)
        )
        with self._database.begin_transaction(writing=False) as connection:
            conversations = connection.scalars(query).all()
        for start in range(0, len(conversations), _DELETE_BATCH_SIZE):  # short transactions, since requests wait
            with self._database.begin_transaction() as connection:
                batch = conversations[start : start + _DELETE_BATCH_SIZE]
                connection.execute(sql.delete(records).where(records.c.conversation.in_(batch)))
