"""`MemoryStore`: repair state that lasts as long as its process."""

import threading
import time
from collections import OrderedDict
from collections.abc import Sequence

from thinkbind.repair.options import DEFAULT_LIFETIME_HOURS
from thinkbind.storage.repair_record import RepairRecord


class MemoryStore:
    """A `RecordStore` of at most `max_bytes`. It evicts the conversations that have been idle for longest."""

    is_remote = False

    def __init__(self, max_bytes: int = 256 * 2**20, lifetime_seconds: float = DEFAULT_LIFETIME_HOURS * 3600) -> None:
        self.lifetime_seconds = lifetime_seconds
        self.size_bytes = 0
        self._max_bytes = max_bytes
        self._conversations: OrderedDict[bytes, list[RepairRecord]] = OrderedDict()
        self._records_by_key: dict[bytes, list[RepairRecord]] = {}
        self._lock = threading.Lock()

    def find_records(self, lookup_keys: Sequence[bytes]) -> list[RepairRecord]:
        """Return the records that have one of `lookup_keys`."""
        with self._lock:
            return [record for key in lookup_keys for record in self._records_by_key.get(key, ())]

    def list_conversation(self, conversation: bytes) -> list[RepairRecord]:
        """Return all records of `conversation`."""
        with self._lock:
            return list(self._conversations.get(conversation, ()))

    def add_records(self, new_records: Sequence[RepairRecord]) -> None:
        """Store `new_records`, then evict what has expired or exceeds the limit."""
        with self._lock:
            for record in new_records:
                self._conversations.setdefault(record.conversation, []).append(record)
                self._conversations.move_to_end(record.conversation)
                self._records_by_key.setdefault(record.lookup_key, []).append(record)
                self.size_bytes += record.size_bytes
            idle_since = time.time() - self.lifetime_seconds
            while self._conversations and (
                self.size_bytes > self._max_bytes or next(iter(self._conversations.values()))[-1].created < idle_since
            ):
                self._evict_oldest_conversation()

    def _evict_oldest_conversation(self) -> None:
        for record in self._conversations.popitem(last=False)[1]:
            self.size_bytes -= record.size_bytes
            self._records_by_key[record.lookup_key].remove(record)
            if not self._records_by_key[record.lookup_key]:
                del self._records_by_key[record.lookup_key]
