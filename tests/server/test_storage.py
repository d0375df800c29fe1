"""The storage limit, batch leases and schema versions."""

import sqlite3
import time
from contextlib import closing
from io import BytesIO
from pathlib import Path

import pytest

from thinkbind.binding.state import Account
from thinkbind.errors import ThinkbindError
from thinkbind.protocol.errors import ApiError
from thinkbind.storage import Storage
from thinkbind.storage.batches import BatchItemResult
from thinkbind.storage.database import SECONDS_PER_DAY


@pytest.fixture
def storage(tmp_path):
    with closing(Storage(tmp_path / "db", capacity=1000)) as storage:
        yield storage


@pytest.fixture
def clock(monkeypatch):
    now = [1_800_000_000.0]
    monkeypatch.setattr(time, "time", lambda: now[0])
    return now


def upload_file(storage, size):
    return storage.files.add_file("a", "name", "text/plain", BytesIO(bytes(size)), 3 * SECONDS_PER_DAY).id


def load_version_1_database(path, extra_sql=""):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(Path(__file__).with_name("schema-1.sql").read_text() + extra_sql)


def test_capacity_rejects_writes_until_data_is_deleted_or_expires(storage, clock):
    storage.threads.add_turn("a", "msg_1", None, b"{}", bytes(400))
    file = upload_file(storage, 400)
    with pytest.raises(ApiError, match="storage is full"):
        upload_file(storage, 400)
    assert len(storage.files.list_page("a", 10, None, None)) == 1
    storage.files.delete_file("a", file)
    file = upload_file(storage, 400)
    clock[0] += 2 * SECONDS_PER_DAY
    assert storage.threads.load_thread("a", "msg_1") is None
    upload_file(storage, 600)
    assert storage.files.read_file("a", file) == ("text/plain", bytes(400))


def test_item_processed_by_two_servers_keeps_the_first_result(storage, clock):
    batch = storage.batches.add_batch(Account("a"), "", "", {"x": b"{}", "y": b"{}"}).row.id
    assert [item.position for item in storage.batches.lease_items(batch, 1)] == [0]
    assert [item.position for item in storage.batches.lease_items(batch, 9)] == [1]
    clock[0] += 11
    assert [item.position for item in storage.batches.lease_items(batch, 1)] == [0]
    storage.batches.save_results(batch, [BatchItemResult(0, "succeeded", b"first")])
    storage.batches.save_results(batch, [BatchItemResult(0, "errored", b"second")], "expired")
    assert storage.batches.list_results(batch, 0, 9) == [("x", "succeeded", b"first"), ("y", "expired", b"")]
    assert storage.batches.list_unfinished() == []


def test_version_1_database_opens(storage, tmp_path, clock):
    load_version_1_database(tmp_path / "db")
    assert storage.threads.load_thread("a", "msg_1").turns == [b"[]"]
    assert storage.files.read_file("a", storage.files.list_page("a", 1, None, None)[0].id) == ("text/plain", b"hi")
    assert storage.batches.lease_items(storage.batches.list_unfinished()[0].id, 1) == [(0, b"{}")]


def test_newer_schema_version_is_rejected(storage, tmp_path):
    load_version_1_database(tmp_path / "db", "UPDATE thinkbind SET version = 2;")
    with pytest.raises(ThinkbindError, match="has schema 2"):
        storage.database.check_connection()
