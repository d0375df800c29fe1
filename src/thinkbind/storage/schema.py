"""The tables. Times are seconds since the epoch. A change to a table needs a new `VERSION` and a migration.

A table outside `metadata` is not covered by `VERSION`: the feature that uses it creates it, and others ignore it.
"""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

VERSION = 1

metadata = MetaData()


def _build_account_columns() -> list[Column[Any]]:
    """Return the columns of an account-owned row. Its `size` counts towards the storage limit until it expires."""
    return [
        Column("id", Text, primary_key=True),
        Column("account", Text, nullable=False, index=True),
        Column("size", BigInteger, nullable=False),
        Column("created", Double, nullable=False),
        Column("expires", Double, nullable=False, index=True),
    ]


def _build_child_columns(parent_table: str) -> list[Column[Any]]:
    """Return the key columns of an ordered row that is deleted with its row in `parent_table`."""
    return [
        Column("owner", ForeignKey(f"{parent_table}.id", ondelete="CASCADE"), primary_key=True),
        Column("position", Integer, primary_key=True),
    ]


state = Table(
    "thinkbind",
    metadata,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("used", BigInteger, nullable=False),
)
threads = Table("threads", metadata, *_build_account_columns(), Column("head", LargeBinary, nullable=False))
thread_turns = Table(
    "thread_turns",
    metadata,
    *_build_child_columns("threads"),
    Column("message_id", Text, nullable=False, unique=True),
    Column("continued", Boolean, nullable=False),
    Column("messages", LargeBinary, nullable=False),
)
files = Table(
    "files",
    metadata,
    *_build_account_columns(),
    Column("filename", Text, nullable=False),
    Column("mime_type", Text, nullable=False),
)
file_chunks = Table(
    "file_chunks", metadata, *_build_child_columns("files"), Column("data", LargeBinary, nullable=False)
)
batches = Table(
    "batches",
    metadata,
    *_build_account_columns(),
    Column("legacy_account", Boolean, nullable=False),
    Column("betas", Text, nullable=False),
    Column("shape", Text, nullable=False),
    Column("canceled", Double),
    Column("ended", Double),
)
batch_items = Table(
    "batch_items",
    metadata,
    *_build_child_columns("batches"),
    Column("custom_id", Text, nullable=False),
    Column("outcome", Text, nullable=False),  # "processing", or the result's type
    Column("leased_until", Double, nullable=False),
    Column("data", LargeBinary, nullable=False),  # the request, until it is replaced by the result
    Index("batch_items_waiting", "outcome", "owner", "position"),
)
prefixes = Table(
    "prefixes",
    metadata,
    Column("key", LargeBinary, primary_key=True),
    Column("expires", Double, nullable=False, index=True),
)
repair_records = Table(
    "repair_records",
    MetaData(),
    Column("id", LargeBinary, primary_key=True),
    Column("lookup_key", LargeBinary, nullable=False, index=True),
    Column("conversation", LargeBinary, nullable=False),
    Column("created", Double, nullable=False),
    Column("size", BigInteger, nullable=False),
    Column("data", LargeBinary, nullable=False),  # encrypted
    Index("repair_records_usage", "conversation", "created", "size"),
)

ACCOUNT_TABLES = (threads, files, batches)
