"""`StateStore`: finds and saves the `RepairState` of a reply, with a cache in front of a `RecordStore`."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from msgspec import Struct

from thinkbind.cache import Cache
from thinkbind.repair.deltas import StateDelta, decode_delta, encode_delta
from thinkbind.repair.record_store import RecordStore, StoreUnavailableError
from thinkbind.rewrite.state import RepairState
from thinkbind.storage.repair_record import RepairRecord

_ID_SIZE = 16
_MAX_CACHED_BYTES = 64 * 2**20
_MAX_CACHED_KEYS = 100_000
_OBJECT_BYTES_PER_STORED_BYTE = 2


class StoredState(Struct):
    """A state with the identity of its record."""

    id: bytes
    conversation: bytes
    state: RepairState
    created: float
    size_bytes: int  # of its record and all that this is relative to
    is_saved: bool = True  # false if the record store failed, so no record may refer to it


def generate_record_id() -> bytes:
    """Return a random id for a record or a conversation."""
    return os.urandom(_ID_SIZE)


class StateStore:
    """The states in `records`. If that store fails, only the cached states are found. Thread-safe."""

    def __init__(self, records: RecordStore) -> None:
        self._records = records
        self._states = Cache[bytes, StoredState](
            _MAX_CACHED_BYTES, lambda stored: _OBJECT_BYTES_PER_STORED_BYTE * stored.size_bytes
        )
        self._ids_by_key = Cache[bytes, bytes](_MAX_CACHED_KEYS)

    def find_first(self, lookup_keys: Sequence[bytes]) -> tuple[bytes, StoredState] | None:
        """Return the first of `lookup_keys` that has a state, with its newest state."""
        if stored := self._get_cached(lookup_keys[0]):
            return lookup_keys[0], stored
        newest_records = {record.lookup_key: record for record in self._find_records(lookup_keys)}
        for key in lookup_keys:
            if stored := self._get_cached(key):
                return key, stored
            if key in newest_records:
                if not (stored := self._load_state(newest_records[key])):
                    return None  # the older states belong to the same expired or incomplete conversation
                self._ids_by_key.put(key, stored.id)
                return key, stored
        return None

    def find_unique(self, lookup_keys: Sequence[bytes]) -> StoredState | None:
        """Return the state of the first of `lookup_keys` that exactly one record has. Others are ambiguous."""
        records = self._find_records(lookup_keys)
        for key in lookup_keys:
            if len(matches := [record for record in records if record.lookup_key == key]) == 1:
                return self._load_state(matches[0])
        return None

    def save_state(
        self, lookup_keys: Sequence[bytes], state: RepairState, conversation: bytes, previous: StoredState | None
    ) -> None:
        """Save `state` under each of `lookup_keys`, as its difference from `previous`."""
        now = time.time()
        parent = previous if previous and previous.is_saved else None
        data = encode_delta(state, parent.state, parent.id) if parent else encode_delta(state, RepairState(), None)
        record = RepairRecord(generate_record_id(), lookup_keys[0], conversation, now, data)
        size_bytes = record.size_bytes + (parent.size_bytes if parent else 0)
        stored = self._states.put(record.id, StoredState(record.id, conversation, state, now, size_bytes, False))
        for key in lookup_keys:
            self._ids_by_key.put(key, record.id)
        alias_data = encode_delta(state, state, record.id) if lookup_keys[1:] else b""
        aliases = [RepairRecord(generate_record_id(), key, conversation, now, alias_data) for key in lookup_keys[1:]]
        with suppress(StoreUnavailableError):
            self._records.add_records([record, *aliases])
            stored.is_saved = True

    def _get_cached(self, lookup_key: bytes) -> StoredState | None:
        stored = self._states.get(self._ids_by_key.get(lookup_key) or b"")
        return stored if stored and not self._is_expired(stored.created) else None

    def _is_expired(self, created: float) -> bool:
        return created < time.time() - self._records.lifetime_seconds

    def _find_records(self, lookup_keys: Sequence[bytes]) -> list[RepairRecord]:
        """Return the records with `lookup_keys`, oldest first."""
        try:
            return sorted(self._records.find_records(lookup_keys), key=lambda record: record.created)
        except StoreUnavailableError:
            return []

    def _load_state(self, record: RepairRecord) -> StoredState | None:
        """Return the state of `record`, or None if it has expired or a record that it is relative to is missing."""
        try:
            return self._apply_records(record)
        except (StoreUnavailableError, KeyError, msgspec.MsgspecError):
            return None

    def _apply_records(self, newest: RepairRecord) -> StoredState | None:
        """Rebuild and cache the state of `newest` from its chain of deltas. Return None if it has expired."""
        conversation: dict[bytes, RepairRecord] = {}
        if self._is_expired(newest.created):  # a later record keeps the whole conversation alive
            conversation = self._load_conversation(newest.conversation)
            if all(self._is_expired(record.created) for record in conversation.values()):
                return None
        if cached := self._states.get(newest.id):
            return cached
        deltas: list[StateDelta] = []
        size_bytes = 0
        state = RepairState()
        record = newest
        while True:
            deltas.append(decode_delta(record.data))
            size_bytes += record.size_bytes
            if not (parent_id := deltas[-1].parent_id):
                break
            if cached := self._states.get(parent_id):
                state = cached.state
                size_bytes += cached.size_bytes
                break
            conversation = conversation or self._load_conversation(newest.conversation)
            record = conversation[parent_id]
        for delta in reversed(deltas):
            state = delta.apply(state)
        stored = StoredState(newest.id, newest.conversation, state, newest.created, size_bytes)
        return self._states.put(newest.id, stored)

    def _load_conversation(self, conversation: bytes) -> dict[bytes, RepairRecord]:
        return {record.id: record for record in self._records.list_conversation(conversation)}
