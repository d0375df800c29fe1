"""Stored threads. Each turn holds only its own messages."""

import time
from typing import NamedTuple

import sqlalchemy as sql

from thinkbind.storage.database import SECONDS_PER_DAY, Database, build_owner_filter, replace_nul
from thinkbind.storage.schema import thread_turns as turns
from thinkbind.storage.schema import threads

LIFETIME_SECONDS = SECONDS_PER_DAY  # measured from the last turn


class StoredThread(NamedTuple):
    """The content of a thread up to one reply."""

    head: bytes  # a JSON object of `system`, `tools` and the fingerprint of the fixed parameters
    turns: list[bytes]  # each a JSON array of messages
    continued: bool  # whether a later turn follows the last of `turns`


class ThreadStore:
    """The database operations on threads. All methods block."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def load_thread(self, account_id: str, message_id: str) -> StoredThread | None:
        """Return the account's thread up to the reply `message_id`, or None if there is no such reply."""
        query = sql.select(threads.c.head, turns.c.owner, turns.c.position, turns.c.continued).join(turns)
        with self._database.begin_transaction(writing=False) as connection:
            last_turn = connection.execute(
                query.where(build_owner_filter(threads, account_id), turns.c.message_id == replace_nul(message_id))
            ).first()
            if last_turn is None:
                return None
            messages_query = sql.select(turns.c.messages).where(
                turns.c.owner == last_turn.owner, turns.c.position <= last_turn.position
            )
            return StoredThread(
                last_turn.head, list(connection.scalars(messages_query.order_by(turns.c.position))), last_turn.continued
            )

    def add_turn(
        self, account_id: str, message_id: str, previous_message_id: str | None, head: bytes | None, messages: bytes
    ) -> bool:
        """Store the turn that ends in the reply `message_id`. If `head` is given, the turn starts a new thread.

        Return False, and store nothing, if `previous_message_id` has already been continued.
        """
        now = time.time()
        size = len(messages) + len(head or b"")
        owner = message_id
        position = 0
        with self._database.begin_transaction() as connection:
            if previous_message_id:
                mark_continued = sql.update(turns).where(turns.c.message_id == previous_message_id, ~turns.c.continued)
                last_turn = connection.execute(
                    mark_continued.values(continued=True).returning(turns.c.owner, turns.c.position)
                ).first()
                if last_turn is None:
                    return False
            if head is None:
                assert last_turn
                owner = last_turn.owner
                position = last_turn.position + 1
                update = sql.update(threads).values(size=threads.c.size + size, expires=now + LIFETIME_SECONDS)
                connection.execute(update.where(threads.c.id == owner))
            else:
                thread = {
                    "id": owner,
                    "account": account_id,
                    "size": size,
                    "created": now,
                    "expires": now + LIFETIME_SECONDS,
                }
                connection.execute(sql.insert(threads), {**thread, "head": head})
            turn = {"owner": owner, "position": position, "message_id": message_id, "continued": False}
            connection.execute(sql.insert(turns), {**turn, "messages": messages})
            self._database.reserve_bytes(connection, size)
        return True
