"""Data that release 0.1.0 wrote opens completely and keeps its meaning. samples.py describes how it was written."""

import json
import shutil
import sqlite3
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path

import jsonschema
import pytest
from compatibility.samples import (
    API_KEY,
    BETAS,
    FILE_TEXT,
    JOURNALS,
    MODEL,
    REASONING,
    RESEARCH_KEY,
    fetch_resource,
    resume_journal,
    start_sample_backend,
    start_sample_server,
)
from model_server import start_model_server
from support import ROOT, ScriptedConversation, make_user_message, run_thinkbind, start_server

SAMPLES = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((SAMPLES / "expected.json").read_bytes())
REPORT = json.loads((SAMPLES / "report.json").read_bytes())
FAR_FUTURE = datetime(2200, 1, 1, tzinfo=timezone.utc)


def install_samples(home):
    """Copy the samples to `home`, and restore the key ring and the database. Return `home`."""
    shutil.copytree(SAMPLES, home, dirs_exist_ok=True)
    (home / "thinkbind").mkdir()
    (home / "keys.json").chmod(0o600)
    (home / "keys.json").rename(home / "thinkbind/keys.json")
    with closing(sqlite3.connect(home / "thinkbind/thinkbind.db")) as database, database:
        database.executescript((SAMPLES / "database.sql").read_text("utf-8"))
        for table in ("threads", "files", "batches"):  # otherwise the rows expire a day or a month after the release
            database.execute(f"UPDATE {table} SET expires = ?", [FAR_FUTURE.timestamp()])
    return home


def omit_keys(mapping, *keys):
    """Return a copy of `mapping` without `keys`."""
    return {key: value for key, value in mapping.items() if key not in keys}


@pytest.fixture
def home(tmp_path):
    """A working directory with a private copy of the samples."""
    return install_samples(tmp_path)


@pytest.fixture(scope="module")
def server_url(tmp_path_factory):
    """The URL of a server that uses the sample key ring, database, config and rules."""
    with start_sample_server(install_samples(tmp_path_factory.mktemp("samples"))) as url:
        yield url


def test_the_key_ring_lists_both_keys(home):
    key_ids = [key["id"] for key in json.loads((SAMPLES / "keys.json").read_bytes())["keys"]]
    output = run_thinkbind(home, "keys", "list").stdout
    assert [key_id in output for key_id in key_ids] == [True, True]


def test_thinking_and_compaction_signatures_keep_their_bindings(server_url):
    conversation = ScriptedConversation(server_url, API_KEY, BETAS, **EXPECTED["request"])
    block_types = {block["type"] for message in conversation.messages for block in message["content"]}
    assert block_types >= {"compaction", "thinking", "redacted_thinking"}
    assert conversation.send_messages(on_mismatch="error").message["input_transformations"] == []
    assert conversation.send_messages(system="Changed.").error == REPORT["findings"][0]["api_said"]


def test_a_backend_signature_restores_its_reasoning(home):
    assert REASONING not in json.dumps(EXPECTED["backend_request"])
    with start_sample_backend(home) as (url, model_server):
        reply = ScriptedConversation(url, API_KEY, **EXPECTED["backend_request"]).send_messages().message
    assert reply["input_transformations"] == []
    assert REASONING in json.dumps(model_server.last_request["messages"])
    assert model_server.last_request["model"] == "large.gguf"


def test_the_config_defines_keys_links_and_creation_dates(server_url):
    assert ScriptedConversation(server_url, "unknown-key").send_messages().status == 401
    linked = ScriptedConversation(server_url, RESEARCH_KEY, BETAS, **EXPECTED["request"])
    assert linked.send_messages().message["input_transformations"] == []
    transformations = linked.send_messages(system="Changed.").message["input_transformations"]
    assert {entry["type"] for entry in transformations} == {"thinking_mismatch_allowed"}


def test_the_rules_file_defines_its_model(server_url):
    assert fetch_resource(server_url, f"/v1/models/{MODEL}").message["max_input_tokens"] == 123456


def test_a_stored_thread_continues_with_its_whole_history(server_url):
    thread = EXPECTED["thread"]
    conversation = ScriptedConversation(server_url, API_KEY, BETAS, **thread["request"])
    continuation = {"type": "continue", "previous_message_id": thread["message_id"]}
    reply = conversation.run_turn(thread=continuation, system=None, tools=None, messages=conversation.messages[-1:])
    assert reply["input_transformations"] == []
    # The new thinking block is valid after the client's copy of the history only if the stored history equals it.
    assert conversation.send_messages(on_mismatch="error").message["input_transformations"] == []


def test_a_stored_file_keeps_its_metadata(server_url):
    metadata = fetch_resource(server_url, f"/v1/files/{EXPECTED['file']['id']}").message
    assert omit_keys(metadata, "expires_at") == omit_keys(EXPECTED["file"], "expires_at")


def test_a_stored_file_keeps_its_content(home):
    # Uploaded files cannot be downloaded, so read the content from the prompt that a backend receives.
    (home / "thinkbind/thinkbind.db").rename(home / "thinkbind/backend.db")
    document = {"type": "document", "source": {"type": "file", "file_id": EXPECTED["file"]["id"]}}
    options = ["--config", "server.toml", "--backend"]
    with (
        start_model_server("small.gguf") as model_server,
        start_server(home, "serve", *options, model_server.url, env={"RESEARCH_KEY": RESEARCH_KEY}) as server,
    ):
        assert (
            ScriptedConversation(server.url, API_KEY, messages=[make_user_message(document)]).send_messages().status
            == 200
        )
    assert FILE_TEXT in json.dumps(model_server.last_request["messages"], ensure_ascii=False)


def test_a_stored_batch_keeps_its_status_and_result(server_url):
    path = f"/v1/messages/batches/{EXPECTED['batch']['id']}"
    batch = fetch_resource(server_url, path).message
    assert omit_keys(batch, "results_url") == omit_keys(EXPECTED["batch"], "results_url")
    assert fetch_resource(server_url, f"{path}/results").message == EXPECTED["batch_result"]


def test_the_sample_journals_contain_every_event_type():
    lines = [line for name in JOURNALS for line in (SAMPLES / name).read_bytes().splitlines()]
    event_types = {json.loads(line)["event"] for line in lines}
    assert event_types == {"start", "want", "queue", "turn", "strip", "compact", "rewind"}


@pytest.mark.parametrize("name", JOURNALS)
def test_a_journal_resumes_with_the_same_state_and_next_request(home, name):
    resumed = resume_journal(home, name)
    assert resumed["next_request"].pop("cache_control") == {"type": "ephemeral"}  # 0.1.0 did not cache by default
    assert resumed == EXPECTED["journals"][name]


def test_a_capture_gives_the_same_report_apart_from_its_wording(home):
    process = run_thinkbind(home, "check", "--rules", "rules.toml", "--format", "json", "capture.jsonl")
    report = json.loads(process.stdout)
    assert process.returncode == 1
    [finding], [summary] = report["findings"], report["by_conversation"]
    [stored_finding], [stored_summary] = REPORT["findings"], REPORT["by_conversation"]
    expected = omit_keys(REPORT, "findings", "by_conversation")
    assert {key: report[key] for key in expected} == expected
    assert {key: summary[key] for key in stored_summary} == stored_summary
    expected = omit_keys(stored_finding, "title", "help")
    assert {key: finding[key] for key in expected} == expected


def test_a_json_report_is_valid_under_the_current_schema():
    jsonschema.validate(REPORT, json.loads((ROOT / "docs/report.schema.json").read_bytes()))
