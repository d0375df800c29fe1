"""`DatabaseStore`: encrypted repair state in SQLite or PostgreSQL. A slow or failed database delays no request long."""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from cryptography.exceptions import InvalidTag

from thinkbind.errors import ThinkbindError
from thinkbind.protocol.errors import ApiError
from thinkbind.repair.options import DEFAULT_LIFETIME_HOURS, DEFAULT_MAX_STORAGE_MEGABYTES
from thinkbind.repair.record_store import StoreUnavailableError
from thinkbind.sealing.keyring import KEY_ID_SIZE, KeyRing
from thinkbind.storage import schema
from thinkbind.storage.database import Database
from thinkbind.storage.repair_record import RepairRecord
from thinkbind.storage.repair_records import RepairRecordTable

T = TypeVar("T")
_LOCK_TIMEOUT_SECONDS = 1
_TIMEOUT_SECONDS = 3
_STARTUP_TIMEOUT_SECONDS = 10
_RECONNECT_INTERVAL_SECONDS = 1
_EVICTION_INTERVAL_SECONDS = 300
_EVICTIONS_PER_CAPACITY = 16  # the limit is also enforced each time this fraction of it has been written
_LOG_INTERVAL_SECONDS = 60
_NONCE_SIZE = 12
_CIPHERTEXT_OFFSET = KEY_ID_SIZE + _NONCE_SIZE
_log = logging.getLogger("thinkbind.repair")


class DatabaseStore:
    """A `RecordStore` in the database URL or SQLite file at `location`, encrypted with `ring`.

    A record's data is `key id | nonce | AES-256-GCM-SIV ciphertext`. Its ids and its lookup key, which depends on the
    credential, are the associated data. The constructor raises `ThinkbindError` for a malformed URL.
    """

    def __init__(
        self,
        location: str | Path,
        ring: KeyRing,
        max_bytes: int = DEFAULT_MAX_STORAGE_MEGABYTES * 2**20,
        lifetime_seconds: float = DEFAULT_LIFETIME_HOURS * 3600,
    ) -> None:
        self.lifetime_seconds = lifetime_seconds
        self.error_count = 0
        self._database = Database(
            location,
            max_bytes,
            syncs_commits=False,
            lock_timeout_seconds=_LOCK_TIMEOUT_SECONDS,
            extra_tables=[schema.repair_records],
        )
        self.is_remote = self._database.is_remote
        self._table = RepairRecordTable(self._database)
        self._ring = ring
        self._max_bytes = max_bytes
        self._next_eviction_time = 0.0
        self._written_bytes = 0  # since the last eviction
        self._reconnection: Future[None] | None = None
        self._logged_at = -math.inf

    def connect(self) -> None:
        """Connect, create the table and delete expired state. A failure is logged, and each request tries again."""
        with suppress(StoreUnavailableError):
            self._run_operation(self._database.check_connection, _STARTUP_TIMEOUT_SECONDS)
            self._start_eviction()

    def find_records(self, lookup_keys: Sequence[bytes]) -> list[RepairRecord]:
        """Return the decrypted records that have one of `lookup_keys`."""
        return self._decrypt_records(self._run_operation(lambda: self._table.find_records(lookup_keys)))

    def list_conversation(self, conversation: bytes) -> list[RepairRecord]:
        """Return the decrypted records of `conversation`."""
        return self._decrypt_records(self._run_operation(lambda: self._table.list_conversation(conversation)))

    def add_records(self, new_records: Sequence[RepairRecord]) -> None:
        """Encrypt and commit `new_records`."""
        self._ring.refresh()
        encrypted = list(map(self._encrypt_record, new_records))
        self._run_operation(lambda: self._table.add_records(encrypted))
        self._written_bytes += sum(record.size_bytes for record in encrypted)
        is_due = time.monotonic() >= self._next_eviction_time
        if is_due or self._written_bytes * _EVICTIONS_PER_CAPACITY > self._max_bytes:
            self._start_eviction()

    def _encrypt_record(self, record: RepairRecord) -> RepairRecord:
        key_id = self._ring.sealing_id
        cipher = self._ring.find_cipher(key_id)  # `sealing_cipher` could change between the two reads
        assert cipher
        nonce = os.urandom(_NONCE_SIZE)
        return record._replace(data=key_id + nonce + cipher.encrypt(nonce, record.data, _build_associated_data(record)))

    def _decrypt_records(self, records: list[RepairRecord]) -> list[RepairRecord]:
        """Return those of `records` that the key ring opens."""
        decrypted = []
        for record in records:
            data = record.data
            with suppress(InvalidTag, ValueError):
                if cipher := self._ring.find_cipher(data[:KEY_ID_SIZE]):
                    nonce = data[KEY_ID_SIZE:_CIPHERTEXT_OFFSET]
                    plaintext = cipher.decrypt(nonce, data[_CIPHERTEXT_OFFSET:], _build_associated_data(record))
                    decrypted.append(record._replace(data=plaintext))
        if len(decrypted) < len(records):
            self._report_error(f"the key ring {self._ring.path} does not open it; all replicas need the same ring")
        return decrypted

    def _run_operation(self, operation: Callable[[], T], timeout_seconds: float = _TIMEOUT_SECONDS) -> T:
        """Return the result of `operation`. After a slow failure, others fail at once until the database responds."""
        if self._reconnection and not self._reconnection.done():
            cause = "the database does not respond"
        else:
            start_time = time.monotonic()
            try:
                # SQLite has its own timeout, and a thread would cost more than the operation.
                return _start_daemon(operation).result(timeout_seconds) if self.is_remote else operation()
            except FutureTimeoutError:
                cause = f"the database did not respond in {timeout_seconds} seconds"
            except ApiError as error:
                cause = f"{self._database.name}: {error.message}"
            except ThinkbindError as error:
                cause = str(error)
            if time.monotonic() - start_time >= _LOCK_TIMEOUT_SECONDS:
                self._reconnection = _start_daemon(self._wait_for_database)
        self._report_error(cause)
        raise StoreUnavailableError

    def _wait_for_database(self) -> None:
        while True:
            with suppress(ApiError), self._database.begin_transaction():
                return
            time.sleep(_RECONNECT_INTERVAL_SECONDS)

    def _start_eviction(self) -> None:
        self._next_eviction_time = time.monotonic() + _EVICTION_INTERVAL_SECONDS
        self._written_bytes = 0
        idle_since = time.time() - self.lifetime_seconds
        _start_daemon(lambda: self._table.evict_conversations(idle_since, self._max_bytes))

    def _report_error(self, cause: str) -> None:
        self.error_count += 1
        if time.monotonic() - self._logged_at >= _LOG_INTERVAL_SECONDS:
            self._logged_at = time.monotonic()
            _log.error("repair state is unavailable: %s", cause, extra={"fields": {"event": "repair_state_failed"}})


def _build_associated_data(record: RepairRecord) -> bytes:
    return b"repair:1:" + record.id + record.lookup_key + record.conversation


def _start_daemon(operation: Callable[[], T]) -> "Future[T]":
    """Run `operation` in a new thread. An executor's threads would block the process's exit while a database hangs."""
    future: Future[T] = Future()

    def run_operation() -> None:
        try:
            future.set_result(operation())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run_operation, name="thinkbind-repair-state", daemon=True).start()
    return future
