"""`RecordStore`: the interface between `StateStore` and the memory or the database that holds its records."""

from collections.abc import Sequence
from typing import Protocol

from thinkbind.storage.repair_record import RepairRecord


class StoreUnavailableError(Exception):
    """The records cannot be read or written now. The store has logged the cause."""


class RecordStore(Protocol):
    """Holds records, and evicts whole conversations. Thread-safe. Each method may raise `StoreUnavailableError`."""

    lifetime_seconds: float  # of a conversation, from its newest record
    is_remote: bool  # its operations wait for the network, so they must not run on an event loop

    def find_records(self, lookup_keys: Sequence[bytes]) -> list[RepairRecord]:
        """Return the records that have one of `lookup_keys`."""

    def list_conversation(self, conversation: bytes) -> list[RepairRecord]:
        """Return all records of `conversation`."""

    def add_records(self, new_records: Sequence[RepairRecord]) -> None:
        """Store `new_records`, which belong to one conversation."""
