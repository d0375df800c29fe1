"""The database connection, the schema version check, the storage limit and the deletion of expired rows."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection, Row, Table
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from thinkbind.errors import ThinkbindError
from thinkbind.protocol.errors import ApiError
from thinkbind.storage import schema

SECONDS_PER_DAY = 86_400
_EXPIRY_INTERVAL_SECONDS = 60
_SCHEMA_LOCK_ID = 0x7468696E6B  # a PostgreSQL advisory lock; arbitrary, but equal on all servers
# Without the second, in milliseconds, a connection to a host that has vanished blocks for a quarter of an hour.
_POSTGRESQL_TIMEOUTS = {"connect_timeout": 5, "tcp_user_timeout": 30_000}


class StorageFullError(ApiError):
    """A write would exceed the storage limit. The client gets a 507."""

    def __init__(self, capacity: int) -> None:
        super().__init__(f"The server's storage is full ({capacity >> 20} MB). Delete files or batches.", 507)


class Database:
    """An SQLite or PostgreSQL database that stores at most `capacity` bytes of account data.

    Without `syncs_commits`, an SQLite commit survives the death of the process, but may not survive a power failure.
    An SQLite write waits `lock_timeout_seconds` for another one. Each of `extra_tables` is created if it is missing.
    """

    def __init__(
        self,
        location: str | Path,
        capacity: int,
        syncs_commits: bool = True,
        lock_timeout_seconds: float = 30,
        extra_tables: Sequence[Table] = (),
    ) -> None:
        self._extra_tables = extra_tables
        self._capacity = capacity
        self._has_schema = False
        self._next_expiry_time = 0.0
        self._engine = _create_engine(location, syncs_commits, lock_timeout_seconds)
        self.is_remote = self._engine.name != "sqlite"
        self.name = self._engine.url.set(query={}).render_as_string(hide_password=True)

    @contextmanager
    def begin_transaction(self, writing: bool = True) -> Iterator[Connection]:
        """Yield a connection in a transaction, which is durable once the context exits.

        Raises `ApiError` with status 503 if the database fails.
        """
        try:
            self._prepare_database()
            with self._begin_raw_transaction(writing) as connection:
                yield connection
        except (SQLAlchemyError, OSError) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            raise ApiError(f"The server's database failed: {str(cause).splitlines()[0]}", 503) from None

    def check_connection(self) -> None:
        """Connect and verify the schema version, so that a failure raises `ThinkbindError` at startup."""
        try:
            with self.begin_transaction(writing=False):
                pass
        except ApiError as error:
            raise ThinkbindError(f"{self.name}: {error.message}") from None

    def close(self) -> None:
        """Close all pooled connections."""
        self._engine.dispose()

    def reserve_bytes(self, connection: Connection, size: int, *, force: bool = False) -> None:
        """Add `size` to the bytes in use. Raises `StorageFullError` if that exceeds the capacity.

        `force` skips the limit: for releasing bytes, and for the results of a batch that was already accepted.
        """
        update = sql.update(schema.state).values(used=schema.state.c.used + size)
        if not connection.execute(
            update if force else update.where(schema.state.c.used + size <= self._capacity)
        ).rowcount:
            raise StorageFullError(self._capacity)

    def delete_rows(self, connection: Connection, table: Table, condition: ColumnElement[bool]) -> int:
        """Delete the rows of `table` that match `condition`, release their bytes, and return the row count."""
        sizes = connection.scalars(sql.delete(table).where(condition).returning(table.c.size)).all()
        if sizes:
            self.reserve_bytes(connection, -sum(sizes), force=True)
        return len(sizes)

    def list_page(
        self, table: Table, account_id: str, limit: int, after: str | None, before: str | None
    ) -> list[Row[Any]]:
        """Return up to `limit + 1` of the account's rows, nearest to the cursor first, or newest first without one."""
        sort_key = sql.tuple_(table.c.created, table.c.id)
        query = sql.select(table).where(build_owner_filter(table, account_id)).limit(limit + 1)
        with self.begin_transaction(writing=False) as connection:
            if cursor := before or after:
                boundary = sql.tuple_(*map(sql.literal, _resolve_cursor(connection, table, account_id, cursor)))
                query = query.where(sort_key > boundary if before else sort_key < boundary)
            columns = (table.c.created, table.c.id)
            return list(
                connection.execute(query.order_by(*(column.asc() if before else column.desc() for column in columns)))
            )

    @contextmanager
    def _begin_raw_transaction(self, writing: bool) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            if self._engine.name == "sqlite":
                # Upgrading a read transaction fails at once if another process is writing. IMMEDIATE waits.
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writing else "BEGIN")
            yield connection

    def _prepare_database(self) -> None:
        """Create the schema on first use, and delete expired rows once in `_EXPIRY_INTERVAL_SECONDS`."""
        if not self._has_schema:
            with self._begin_raw_transaction(writing=True) as connection:
                self._create_schema(connection)
            self._has_schema = True
        if (now := time.time()) >= self._next_expiry_time:
            self._next_expiry_time = now + _EXPIRY_INTERVAL_SECONDS
            for table in schema.ACCOUNT_TABLES:
                with self._begin_raw_transaction(writing=True) as connection:
                    self.delete_rows(connection, table, table.c.expires < now)
            with self._begin_raw_transaction(writing=True) as connection:
                connection.execute(sql.delete(schema.prefixes).where(schema.prefixes.c.expires < now))

    def _create_schema(self, connection: Connection) -> None:
        """Create the tables if they do not exist. Raises `ApiError` if the stored schema version differs."""
        if self._engine.name == "postgresql":
            connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_SCHEMA_LOCK_ID)))
        if not sql.inspect(connection).has_table(schema.state.name):
            schema.metadata.create_all(connection, checkfirst=False)
            connection.execute(sql.insert(schema.state).values(version=schema.VERSION, used=0))
        version = connection.scalar(sql.select(schema.state.c.version))
        if version != schema.VERSION:
            raise ApiError(f"The database has schema {version}, and this thinkbind reads {schema.VERSION}", 503)
        for table in self._extra_tables:
            table.create(connection, checkfirst=True)


def build_owner_filter(table: Table, account_id: str, row_id: str | None = None) -> ColumnElement[bool]:
    """Return a condition that matches the account's unexpired rows, or only the one with `row_id`."""
    visible = (table.c.account == account_id) & (table.c.expires > time.time())
    return visible if row_id is None else visible & (table.c.id == replace_nul(row_id))


def encode_cursor(row: Row[Any]) -> str:
    """Return a page cursor for `row`. Unlike an id, it stays valid if the client deletes the row while listing."""
    return f"page_{row.created!r}_{row.id}"


def _resolve_cursor(connection: Connection, table: Table, account_id: str, cursor: str) -> tuple[float, str]:
    """Return the sort key `(created, id)` for `cursor`, which is a row id or a result of `encode_cursor`."""
    if match := re.fullmatch(r"page_(\d+\.\d+)_(\w+)", cursor):
        return float(match[1]), match[2]
    created = connection.scalar(sql.select(table.c.created).where(build_owner_filter(table, account_id, cursor)))
    if created is None:
        raise ApiError(f"No such id to page from: {cursor}", 404)
    return created, cursor


def replace_nul(text: str) -> str:
    """Return `text` with each NUL replaced by U+FFFD, because PostgreSQL cannot store NUL in text."""
    return text.replace("\0", "\N{REPLACEMENT CHARACTER}")


def _create_engine(location: str | Path, syncs_commits: bool, lock_timeout_seconds: float) -> sql.Engine:
    if isinstance(location, str) and location.startswith("postgres") and location.count("@") > 1:
        # The rest of the password would be parsed as the host, and printed in error messages.
        raise ThinkbindError("--database: write an @ in the user name or the password as %40")
    try:
        url = sql.URL.create("sqlite", database=str(location)) if isinstance(location, Path) else sql.make_url(location)
    except (ArgumentError, ValueError):
        raise ThinkbindError("--database: expected postgresql://USER@HOST/NAME or sqlite:///PATH") from None
    if url.get_backend_name() in ("postgresql", "postgres"):
        try:
            return sql.create_engine(
                url.set(drivername="postgresql+psycopg"), pool_pre_ping=True, connect_args=_POSTGRESQL_TIMEOUTS
            )
        except ImportError:
            raise ThinkbindError("PostgreSQL needs a driver: install thinkbind with its `postgres` extra") from None
    if url.drivername != "sqlite" or url.database in (None, "", ":memory:"):
        raise ThinkbindError("--database: expected postgresql://USER@HOST/NAME or sqlite:///PATH")
    engine = sql.create_engine(url, connect_args={"timeout": lock_timeout_seconds, "isolation_level": None})

    @sql.event.listens_for(engine, "do_connect")
    def create_private_file(*_: object) -> None:
        if not Path(str(url.database)).exists():  # closing a file that SQLite has open would release its locks
            os.close(os.open(str(url.database), os.O_CREAT, 0o600))

    @sql.event.listens_for(engine, "connect")
    def configure_connection(connection: Any, _: object) -> None:
        connection.executescript("PRAGMA auto_vacuum=FULL; PRAGMA journal_mode=WAL; PRAGMA foreign_keys=ON")
        if not syncs_commits:
            connection.executescript("PRAGMA synchronous=NORMAL")

    return engine
