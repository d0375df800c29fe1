"""Tests the stored state of repair: its size, expiry, encryption, failures and replicas."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest
from gateways import RawUpstream, start_proxy
from repair.driver import LONG_PROMPT, run_valid_turn, start_repairing_proxy
from services import DATABASE_PASSWORD, find_free_port, start_nginx, start_postgres, wait_until
from support import ROOT, ScriptedConversation, make_tool

from thinkbind.repair.database_store import DatabaseStore
from thinkbind.repair.memory_store import MemoryStore
from thinkbind.sealing.keyring import KeyRing
from thinkbind.storage.database import Database

HEADER = "thinkbind-repair"


@pytest.fixture
def database_path(tmp_path):
    """The path of a new SQLite file."""
    return tmp_path / "repair.db"


def query_value(path, statement):
    """Return the single value that `statement` selects from the SQLite file at `path`."""
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(statement).fetchone()[0]


def get_header_after_edit(conversation):
    """Return what repair does about a new system prompt."""
    return conversation.send_messages(system="Another prompt.").headers[HEADER]


@pytest.mark.parametrize("is_repairable", [True, False])
def test_each_turn_adds_a_constant_amount_of_state(proxy, is_repairable):
    prompt = "".join(f"Rule {index}: check each booking twice.\n" for index in range(1500))
    conversation = proxy.start_conversation(tools=[make_tool(f"tool_{index}") for index in range(30)])
    sizes = []
    for minute in range(60):
        conversation.body["system"] = f"It is minute {minute}.\n{prompt}{60 - minute} minutes remain."
        if not is_repairable and minute > 3:
            conversation.messages[-5]["content"][0]["content"] = "Cleared."
        conversation.run_turn("thinking,tool_use")
        sizes.append(proxy.records.size_bytes)
    assert bool(proxy.interceptor.summary.fallbacks) != is_repairable
    assert sizes[0] < 1.3 * len(prompt)
    assert sizes[59] - sizes[39] < 1.1 * (sizes[39] - sizes[19]) < 20 * 2000


@pytest.mark.parametrize("in_memory", [True, False])
def test_idle_conversation_expires_and_an_active_one_keeps_all_its_turns(url, database_path, monkeypatch, in_memory):
    store = MemoryStore(lifetime_seconds=1000) if in_memory else DatabaseStore(database_path, KeyRing(), 2**20, 1000)
    start_time = time.time()
    with start_repairing_proxy(url, store) as proxy:
        idle = proxy.start_conversation("thinking,text")
        active = proxy.start_conversation("thinking,text")
        monkeypatch.setattr(time, "time", lambda: start_time + 700)
        active.run_turn()
        monkeypatch.setattr(time, "time", lambda: start_time + 1400)
        del active.messages[3:]
        assert get_header_after_edit(active) == "repaired=system"
        if not in_memory:
            store.connect()
            wait_until(
                lambda: query_value(database_path, "SELECT count(DISTINCT conversation) FROM repair_records") == 1
            )
        assert get_header_after_edit(idle) == "fallback=no_state"


@pytest.mark.parametrize("in_memory", [True, False])
def test_size_limit_evicts_the_oldest_conversations(url, database_path, in_memory):
    store = MemoryStore(20_000) if in_memory else DatabaseStore(database_path, KeyRing(), 20_000)
    with start_repairing_proxy(url, store) as proxy:
        conversations = [proxy.start_conversation("thinking,text", system=LONG_PROMPT) for _ in range(30)]
        if not in_memory:
            wait_until(lambda: query_value(database_path, "SELECT sum(size) FROM repair_records") <= 20_000)
        proxy.restart()
        assert get_header_after_edit(conversations[-1]) == "repaired=system"
        assert get_header_after_edit(conversations[0]) == "fallback=no_state"


def test_state_opens_after_a_key_rotation_and_not_with_another_ring(url, database_path, tmp_path, caplog):
    ring = KeyRing()
    with start_repairing_proxy(url, DatabaseStore(database_path, ring)) as proxy:
        conversation = proxy.start_conversation("thinking,text")
        ring.rotate_key()
        conversation.run_turn()
        proxy.restart()
        assert get_header_after_edit(conversation) == "repaired=system"
        proxy.records = DatabaseStore(database_path, KeyRing(tmp_path / "other.json"))
        proxy.restart()
        assert get_header_after_edit(conversation) == "fallback=no_state"
    assert "all replicas need the same ring" in caplog.text


def test_repair_shares_a_version_1_database_with_the_server(url, database_path):
    with closing(sqlite3.connect(database_path)) as connection:
        connection.executescript((ROOT / "tests/server/schema-1.sql").read_text())
    with start_repairing_proxy(url, DatabaseStore(database_path, KeyRing())) as proxy:
        conversation = proxy.start_conversation("thinking,text")
        proxy.restart()
        assert get_header_after_edit(conversation) == "repaired=system"
    Database(database_path, 2**20).check_connection()
    assert query_value(database_path, "SELECT version FROM thinkbind") == 1


def test_locked_database_delays_one_request_and_then_catches_up(url, database_path):
    store = DatabaseStore(database_path, KeyRing())
    with start_repairing_proxy(url, store) as proxy, closing(sqlite3.connect(database_path)) as connection:
        conversation = proxy.start_conversation("thinking,text")
        connection.execute("BEGIN IMMEDIATE")
        run_valid_turn(conversation, system="Version 1.")
        start_time = time.monotonic()
        for _ in range(3):
            run_valid_turn(conversation, system="Version 2.")
        assert time.monotonic() - start_time < 2
        connection.rollback()
        error_counts = []

        def is_saved():
            error_counts.append(store.error_count)
            run_valid_turn(conversation)
            return store.error_count == error_counts[-1]

        wait_until(is_saved)
        proxy.restart()
        run_valid_turn(conversation, system="Version 3.")


def test_database_that_never_responds_delays_only_the_first_request(url):
    with RawUpstream() as silent_server:
        store = DatabaseStore(silent_server.url.replace("http://", "postgresql://thinkbind@") + "/postgres", KeyRing())
        with start_repairing_proxy(url, store) as proxy:
            conversation = proxy.start_conversation("thinking,text")
            start_time = time.monotonic()
            for number in range(3):
                run_valid_turn(conversation, system=f"Version {number}.")
            assert time.monotonic() - start_time < 3
    assert store.error_count == 4


def test_corrupt_database_fails_no_request(url, database_path, caplog):
    database_path.write_bytes(b"Not a database. " * 100)
    with start_repairing_proxy(url, DatabaseStore(database_path, KeyRing())) as proxy:
        run_valid_turn(proxy.start_conversation("thinking,text"), system="Another prompt.")
    assert "file is not a database" in caplog.text


def test_unreachable_database_fails_no_request(url, tmp_path):
    database = f"postgresql://thinkbind:{DATABASE_PASSWORD}@127.0.0.1:{find_free_port()}/postgres"
    conversation = ScriptedConversation(url).run_turns("thinking,text")
    with start_proxy(tmp_path, url, "--repair", "--database", database) as gateway:
        conversation.url = gateway.url
        assert conversation.run_turn(system="Another prompt.")["input_transformations"]
        assert gateway.sum_metric("repair_fallbacks_total", reason="no_state") == 1
        assert gateway.sum_metric("repair_state_errors_total") > 0
        log = gateway.stop()
    assert [line["event"] for line in log].count("repair_state_failed") == 1
    assert DATABASE_PASSWORD not in str(log)


def test_replicas_in_rotation_repair_every_conversation_while_one_is_killed(url, tmp_path):
    with ExitStack() as stack:
        database = stack.enter_context(start_postgres())
        environment = {"THINKBIND_HOME": str(tmp_path / "shared-ring"), "THINKBIND_DATABASE": database.url}
        replicas = [
            stack.enter_context(start_proxy(tmp_path / name, url, "--repair", env=environment)) for name in "ab"
        ]
        front_url = stack.enter_context(start_nginx(*(replica.url for replica in replicas)))
        pool = stack.enter_context(ThreadPoolExecutor(6))
        conversations = [ScriptedConversation(front_url, f"key-{index}") for index in range(6)]

        def run_conversation(conversation):
            for minute in range(12):
                conversation.body["system"] = f"{LONG_PROMPT}It is minute {minute}."
                conversation.body["tools"] = [make_tool(f"tool_{minute // 3}")]
                if conversation is conversations[0] and minute == 6:
                    assert all(replica.sum_metric("repairs_total", kind="system") for replica in replicas)
                    replicas[0].process.kill()
                try:
                    run_valid_turn(conversation, "thinking,tool_use")
                except (ValueError, OSError):  # nginx's 502 for a request in progress on that replica
                    run_valid_turn(conversation, "thinking,tool_use")

        list(pool.map(run_conversation, conversations))
        assert (
            replicas[1].sum_metric("repair_fallbacks_total")
            == replicas[1].sum_metric("findings_total", severity="error")
            == 0
        )

        database.stop()
        run_valid_turn(conversations[0], system="The database is down.")
        database.start()
        run_valid_turn(conversations[0], system="The database is back.")
        with start_proxy(tmp_path / "c", url, "--repair", env=environment) as new_replica:
            conversations[0].url = new_replica.url
            run_valid_turn(conversations[0])
