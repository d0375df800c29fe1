"""Short capture lines bypass the flow, and the report is the same as if they had not."""

import gc
import json
import random
import sys

import pytest
from random_logs import LOG_KINDS, MODEL, encode_records, generate_log, scatter_records

import thinkbind
from thinkbind.captures import message_cache
from thinkbind.captures.log_parser import LogParser
from thinkbind.checker import partitions, plain_lines
from thinkbind.checker.spool import writer

BETAS = {"anthropic-beta": "interleaved-thinking-2025-05-14"}
DROP_BLOCK = {"type": "adaptive", "block_binding": {"prefix_mismatch_behavior": "drop_block"}}
DROPPED = {"type": "thinking_dropped", "path": "messages.1.content.0", "reason": "prefix_binding_mismatch"}
DEEP_VALUE = json.loads("[" * 200 + "]" * 200)
# Each is the path of a field in a record, and its new value.
VALID_CHANGES = [
    (["url"], None),
    (["url"], "/v1/messages/count_tokens"),
    (["url"], "/v1/chat/completions"),
    (["url"], "https://bedrock-runtime.example.test/model/anthropic.claude-fable-5-1/invoke"),
    (["url"], "https://gateway.example.test/anthropic/v1/messages"),
    (["headers"], BETAS),
    (["headers"], {"anthropic-user-profile-id": "other", "team": "from-header"}),
    (["status"], None),
    (["status"], 500),
    (["version"], 1),
    (["team"], None),
    (["metadata"], {"team": "nested"}),
    (["timestamp"], "2027-01-15T08:00:00Z"),
    (["timestamp"], None),
    (["request_id"], "req_1"),
    (["request", "model"], "claude-opus-4-1"),
    (["request", "metadata"], {"team": "in-request"}),
    (["request", "thinking"], DROP_BLOCK),
    (["request", "anthropic_beta"], ["compact-2026-01-12"]),
    (["request", "compaction"], {"type": "summarize"}),
    (["request", "messages"], []),
    (["response", "id"], None),
    (["response", "request_id"], "req_2"),
    (["response", "usage"], {"input_tokens": "7", "cache_creation_input_tokens": 5}),
    (["response", "input_transformations"], []),
    (["response", "input_transformations"], [DROPPED]),
    (["response", "content"], []),
    (["response", "content", 0, "signature"], ""),
    (["response", "content", -1, "input"], {"amount": 1.0, "share": 0.5}),
]
INVALID_CHANGES = [
    (["request", "system"], 7),
    (["request", "tools"], "search"),
    (["request", "context_management"], {"edits": DEEP_VALUE}),
    (["request", "messages", -1, "content"], [{"text": "It has no type."}]),
    (["request", "messages", -1, "content"], [{"type": "tool_use", "input": DEEP_VALUE}]),
    (["response", "content"], ["It is no block."]),
    (["response", "content", -1, "input"], DEEP_VALUE),
    (["response", "output"], 7),
]


@pytest.fixture
def plain_counts(monkeypatch):
    """The number of lines in each run that bypassed the flow."""
    counts = []
    add_lines = plain_lines.PlainLineWriter.add_lines

    def count_lines(self, parsed_lines):
        counts.append(len(parsed_lines))
        add_lines(self, parsed_lines)

    monkeypatch.setattr(plain_lines.PlainLineWriter, "add_lines", count_lines)
    return counts


def check_with_flows(monkeypatch, path, **options):
    monkeypatch.setattr(plain_lines, "_MAX_LINE_BYTES", 0)
    return thinkbind.check(path, **options)


def change_field(record, path, value):
    for key in path[:-1]:
        record = record[key]
    record[path[-1]] = value


def generate_changed_log(seed, changes):
    """Return a log in which each of `changes` is made to two random records."""
    records = json.loads(json.dumps(generate_log(seed)))
    answered = [record for record in records if record["status"] == 200]
    for record, change in zip(random.Random(seed).sample(answered, 2 * len(changes)), 2 * changes, strict=True):
        change_field(record, *change)
    return records


@pytest.mark.parametrize("kind", [kind for kind in LOG_KINDS if kind != "requests_only"])
def test_every_kind_of_log_gives_the_report_of_its_flows(tmp_path, monkeypatch, plain_counts, kind):
    directory = scatter_records(generate_log(0, kind), tmp_path / "log", 0)
    report = thinkbind.check(directory, group_by="team")
    assert sum(plain_counts) > report.requests / 10
    plain_counts.clear()
    assert report == check_with_flows(monkeypatch, directory, group_by="team")
    assert not plain_counts


@pytest.mark.parametrize(
    "options", [{}, {"no_content": True}, {"group_by": "team"}, {"group_by": "response.id"}], ids=str
)
@pytest.mark.parametrize("seed", range(3))
def test_no_field_is_taken_from_another_line(tmp_path, monkeypatch, plain_counts, seed, options):
    (tmp_path / "log.jsonl").write_bytes(encode_records(generate_changed_log(seed, VALID_CHANGES)))
    report = thinkbind.check(tmp_path, **options)
    assert report.requests / 2 < sum(plain_counts) < report.requests
    assert report == check_with_flows(monkeypatch, tmp_path, **options)


@pytest.mark.parametrize("change", INVALID_CHANGES, ids=lambda change: ".".join(map(str, change[0])))
def test_a_malformed_line_is_reported_with_its_location(tmp_path, monkeypatch, change):
    (tmp_path / "log.jsonl").write_bytes(encode_records(generate_changed_log(0, [change])))
    report = thinkbind.check(tmp_path)
    assert len({problem.line for problem in report.problems}) == 2
    assert report == check_with_flows(monkeypatch, tmp_path)


@pytest.mark.parametrize("has_messages", [True, False])
def test_a_line_of_a_later_capture_version_is_refused(tmp_path, has_messages):
    records = generate_log(0, conversation_count=2)
    if not has_messages:
        records[1] = {"url": "/v1/messages", "request": {"model": MODEL, "messages": []}}
    records[1]["version"] = 99
    (tmp_path / "log.jsonl").write_bytes(encode_records(records))
    with pytest.raises(thinkbind.ThinkbindError, match=r"log\.jsonl:2: this capture has version 99"):
        thinkbind.check(tmp_path)


def test_an_integral_float_in_a_reply_equals_its_resent_integer(tmp_path, plain_counts):
    def build_content(turn, amount):
        call = {"type": "tool_use", "id": f"toolu_{turn}", "name": "pay", "input": {"amount": amount}}
        return [{"type": "thinking", "thinking": "", "signature": f"signature-{turn}"}, call]

    messages = [{"role": "user", "content": "Pay."}]
    records = []
    for turn in range(3):
        response = {"type": "message", "model": MODEL, "content": build_content(turn, 5.0)}
        records.append({"request": {"model": MODEL, "messages": list(messages)}, "response": response})
        result = {"type": "tool_result", "tool_use_id": f"toolu_{turn}", "content": "Paid."}
        messages += [{"role": "assistant", "content": build_content(turn, 5)}, {"role": "user", "content": [result]}]
    (tmp_path / "log.jsonl").write_bytes(encode_records(records))
    report = thinkbind.check(tmp_path)
    assert (report.outcome, report.coverage.floats, sum(plain_counts)) == ("clean", 2, 3)


def generate_long_chat(rng, thinking_turns):
    """Return 40 turns whose first has a common question. Only `thinking_turns` have ids, and the last has an edit."""
    body = {"model": MODEL, "system": "Answer.", "messages": [{"role": "user", "content": "Hello."}]}
    records = []
    for turn in range(40):
        thinking = [{"type": "thinking", "thinking": "", "signature": rng.randbytes(30).hex()}]
        content = [*thinking * (turn in thinking_turns), {"type": "text", "text": rng.randbytes(8).hex()}]
        request = body | {"messages": list(body["messages"])} | ({"system": "Be brief."} if turn == 39 else {})
        response = {"type": "message", "model": MODEL, "content": content}
        records.append({"timestamp": 1.8e9 + turn, "request": request, "response": response})
        body["messages"] += [{"role": "assistant", "content": content}, {"role": "user", "content": "Go on."}]
    return records


@pytest.mark.parametrize("max_line_bytes", [0, 3000, 2**15])
@pytest.mark.parametrize("max_cached_items", [0, 5000])
def test_long_conversations_stay_whole_whichever_chunks_are_cached(
    tmp_path, monkeypatch, max_line_bytes, max_cached_items
):
    rng = random.Random(0)
    chats = [generate_long_chat(rng, turns) for turns in ([], [0], [9], [20], [38], range(40))]
    directory = scatter_records([record for chat in chats for record in chat], tmp_path / "log", 0)
    expected = thinkbind.check(directory)
    assert [finding.cause for finding in expected.findings].count("system_rerendered") == 5
    monkeypatch.setattr(partitions, "PARTITION_REQUEST_COUNT", 1)
    monkeypatch.setattr(plain_lines, "_MAX_LINE_BYTES", max_line_bytes)
    monkeypatch.setattr(writer, "_MAX_CACHED_ITEMS", max_cached_items)
    monkeypatch.setattr(message_cache, "_MAX_CACHE_BYTES", 1000 * max_cached_items)
    assert thinkbind.check(directory) == expected


def test_the_caches_of_a_reader_are_freed_without_a_garbage_collection(tmp_path):
    (tmp_path / "log.jsonl").write_bytes(encode_records(generate_log(0, "some_responses")))
    gc.collect()
    gc.disable()  # as in the command and in its workers
    try:
        assert thinkbind.check(tmp_path).requests > 100
        assert not [item for item in gc.get_objects() if type(item) is message_cache.MessageCache]
    finally:
        gc.enable()


def test_a_parser_frees_the_histories_of_the_messages_that_it_forgets(monkeypatch):
    monkeypatch.setattr(message_cache, "_MAX_CACHE_BYTES", 10_000)
    parser = LogParser()
    first_message = parser.parse(b'{"messages": [{"role": "user", "content": "First."}]}').history.message
    unshared = object()
    assert sys.getrefcount(first_message) > sys.getrefcount(unshared)
    for number in range(100):
        parser.parse(b'{"messages": [{"role": "user", "content": "%d"}]}' % number)
    assert sys.getrefcount(first_message) == sys.getrefcount(unshared)
