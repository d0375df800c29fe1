"""Stored batches. Any server may lease an item, and only the first result written for an item is kept."""

import time
from collections import Counter
from typing import Any, NamedTuple

import sqlalchemy as sql
from sqlalchemy import ColumnElement, Connection, Row

from thinkbind.binding.state import Account
from thinkbind.protocol.errors import ApiError
from thinkbind.protocol.ids import generate_id
from thinkbind.storage.database import SECONDS_PER_DAY, Database, build_owner_filter
from thinkbind.storage.schema import batch_items as items
from thinkbind.storage.schema import batches

EXPIRY_SECONDS = SECONDS_PER_DAY  # items still pending after this time get the outcome "expired"
LIFETIME_SECONDS = 29 * SECONDS_PER_DAY
LEASE_SECONDS = 10
PROCESSING = "processing"

_IS_PENDING = items.c.outcome == PROCESSING


class Batch(NamedTuple):
    """A row of the `batches` table, with the counts of its items."""

    row: Row[Any]
    counts: Counter[str]  # the number of items with each outcome


class BatchItemResult(NamedTuple):
    """The result of the item at `position`: its type, and its JSON encoding."""

    position: int
    outcome: str
    data: bytes


class BatchStore:
    """The database operations on batches. All methods block."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def add_batch(self, account: Account, betas: str, shape: str, requests: dict[str, bytes]) -> Batch:
        """Store and return a new batch. `requests` maps each `custom_id` to its request body."""
        now = time.time()
        size = sum(map(len, requests.values()))
        values = {"id": generate_id("msgbatch"), "account": account.id, "size": size, "created": now}
        insert = sql.insert(batches).values(
            **values, expires=now + LIFETIME_SECONDS, legacy_account=account.legacy, betas=betas, shape=shape
        )
        with self._database.begin_transaction() as connection:
            row = connection.execute(insert.returning(batches)).one()
            self._database.reserve_bytes(connection, size)
            connection.execute(
                sql.insert(items).values(owner=row.id, outcome=PROCESSING, leased_until=0),
                [
                    {"position": position, "custom_id": custom_id, "data": data}
                    for position, (custom_id, data) in enumerate(requests.items())
                ],
            )
        return Batch(row, Counter({PROCESSING: len(requests)}))

    def get_batch(self, account_id: str, batch_id: str) -> Batch:
        """Return the account's batch `batch_id`. Raises `ApiError` with status 404 if there is none."""
        with self._database.begin_transaction(writing=False) as connection:
            return _count_outcomes(connection, _get_batch_row(connection, account_id, batch_id))

    def list_page(self, account_id: str, limit: int, after: str | None, before: str | None) -> list[Batch]:
        """Return up to `limit + 1` of the account's batches, in the order of `Database.list_page`."""
        rows = self._database.list_page(batches, account_id, limit, after, before)
        with self._database.begin_transaction(writing=False) as connection:
            return [_count_outcomes(connection, row) for row in rows]

    def cancel_batch(self, account_id: str, batch_id: str) -> Batch:
        """Mark a batch as canceled unless it has ended or is already canceled, and return it."""
        is_active = batches.c.ended.is_(None) & batches.c.canceled.is_(None)
        with self._database.begin_transaction() as connection:
            connection.execute(
                sql.update(batches)
                .where(build_owner_filter(batches, account_id, batch_id), is_active)
                .values(canceled=time.time())
            )
            return _count_outcomes(connection, _get_batch_row(connection, account_id, batch_id))

    def delete_batch(self, account_id: str, batch_id: str) -> None:
        """Delete a batch with its items. Raises `ApiError` if it does not exist or has not ended."""
        with self._database.begin_transaction() as connection:
            if _get_batch_row(connection, account_id, batch_id).ended is None:
                raise ApiError(f"Batch {batch_id} has not ended. Cancel it, and wait for it to end.")
            self._database.delete_rows(connection, batches, batches.c.id == batch_id)

    def list_results(self, batch_id: str, start: int, count: int) -> list[Row[Any]]:
        """Return the `custom_id`, `outcome` and `data` of up to `count` items from position `start`."""
        query = sql.select(items.c.custom_id, items.c.outcome, items.c.data).where(
            _build_range_filter(batch_id, start, count)
        )
        with self._database.begin_transaction(writing=False) as connection:
            return list(connection.execute(query.order_by(items.c.position)))

    def list_unfinished(self) -> list[Row[Any]]:
        """Return the batches of all accounts that have not ended, oldest first."""
        with self._database.begin_transaction(writing=False) as connection:
            return list(connection.execute(sql.select(batches).where(batches.c.ended.is_(None)).order_by("created")))

    def lease_items(self, batch_id: str, count: int) -> list[Row[Any]]:
        """Lease up to `count` pending items that have no current lease, and return their `position` and `data`."""
        now = time.time()
        is_available = (items.c.owner == batch_id) & _IS_PENDING & (items.c.leased_until < now)
        positions = sql.select(items.c.position).where(is_available).order_by(items.c.position).limit(count)
        with self._database.begin_transaction() as connection:
            _lock_batch(connection, batch_id)
            update = sql.update(items).where(items.c.owner == batch_id, items.c.position.in_(positions))
            update = update.values(leased_until=now + LEASE_SECONDS)
            return list(connection.execute(update.returning(items.c.position, items.c.data)))

    def renew_lease(self, batch_id: str, positions: list[int]) -> None:
        """Extend the lease of the items at `positions` to `LEASE_SECONDS` from now."""
        is_leased = (items.c.owner == batch_id) & items.c.position.in_(positions)
        with self._database.begin_transaction() as connection:
            _lock_batch(connection, batch_id)
            connection.execute(sql.update(items).where(is_leased).values(leased_until=time.time() + LEASE_SECONDS))

    def save_results(self, batch_id: str, results: list[BatchItemResult], remaining_outcome: str | None = None) -> None:
        """Store `results`, and end the batch if no item is pending afterwards.

        If `remaining_outcome` is given, every pending item without a current lease gets that outcome.
        """
        now = time.time()
        is_pending = (items.c.owner == batch_id) & _IS_PENDING
        with self._database.begin_transaction() as connection:
            if not _lock_batch(connection, batch_id):
                return
            if results:
                update = sql.update(items).where(is_pending, items.c.position == sql.bindparam("at"))
                parameters = [{"at": position, "outcome": outcome, "data": data} for position, outcome, data in results]
                connection.execute(update, parameters)
            if remaining_outcome:
                update_unleased = sql.update(items).where(is_pending, items.c.leased_until < now)
                connection.execute(update_unleased.values(outcome=remaining_outcome, data=b""))
            if not connection.scalar(sql.select(sql.exists().where(is_pending))):
                self._end_batch(connection, batch_id, now)

    def _end_batch(self, connection: Connection, batch_id: str, now: float) -> None:
        """Mark the batch as ended, and count the size of its results instead of its requests."""
        is_batch = batches.c.id == batch_id
        previous_size = connection.scalar(sql.select(batches.c.size).where(is_batch)) or 0
        size = connection.scalar(
            sql.select(sql.func.sum(sql.func.length(items.c.data))).where(items.c.owner == batch_id)
        )
        connection.execute(sql.update(batches).where(is_batch).values(ended=now, size=size))
        self._database.reserve_bytes(connection, (size or 0) - previous_size, force=True)


def _build_range_filter(batch_id: str, start: int, count: int) -> ColumnElement[bool]:
    return (items.c.owner == batch_id) & items.c.position.between(start, start + count - 1)


def _lock_batch(connection: Connection, batch_id: str) -> bool:
    """Lock the batch's row, so that exactly one server ends it. Return False if it has already ended."""
    query = sql.select(batches.c.id).where(batches.c.id == batch_id, batches.c.ended.is_(None))
    return connection.scalar(query.with_for_update()) is not None


def _get_batch_row(connection: Connection, account_id: str, batch_id: str) -> Row[Any]:
    row = connection.execute(sql.select(batches).where(build_owner_filter(batches, account_id, batch_id))).first()
    if row is None:
        raise ApiError(f"Batch not found: {batch_id}", 404)
    return row


def _count_outcomes(connection: Connection, row: Row[Any]) -> Batch:
    """Return the `Batch` for `row`, with its items counted by outcome."""
    query = sql.select(items.c.outcome, sql.func.count()).where(items.c.owner == row.id).group_by(items.c.outcome)
    return Batch(row, Counter({outcome: count for outcome, count in connection.execute(query)}))  # noqa: C416
