"""Conversations that share a structure are analyzed once, and the report is the same as if each had been analyzed."""

import copy
import random

import pytest
from random_logs import MODEL, encode_records, scatter_records
from support import make_text_block, make_user_message

import thinkbind
from thinkbind.analysis import structure, structure_cache
from thinkbind.checker import partitions

PROMPT = "You answer all questions about the orders of this shop."
SIGNATURE_ERROR = "messages.1.content.0: Invalid `signature` in `thinking` block"


def make_text(rng):
    """Return a text of any length. Some are common, and some differ from those only in white space."""
    if rng.random() < 0.03:
        return rng.choice(["Done.", " Done. ", "Summarize this."])
    return rng.randbytes(rng.choice([30, 30, 30, 30, 30, 200, 2])).hex()


def list_replies(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


def change_system(body, rng):
    body["system"] += rng.choice([f" It is {rng.randrange(10, 99)}."] * 5 + [" ", " Be brief."])


def rewrite_first_answer(body, rng):
    block = body["messages"][2]["content"][0]
    field = "text" if block["type"] == "text" else "content"
    block[field] = rng.choice([make_text(rng)] * 5 + [block[field] + " "])


def remove_thinking(body, rng):
    for message in list_replies(body):
        message["content"] = [block for block in message["content"] if block["type"] != "thinking"]


def remove_question(body, rng):
    body["messages"][-3]["content"] = [{"type": "text", "text": make_text(rng)}]
    body["system"] = rng.choice([body["system"], "You route questions."])


def damage_signature(body, rng):
    block = list_replies(body)[0]["content"][0]
    if block["type"] == "thinking":
        block["signature"] = rng.choice([block["signature"][:8], block["signature"][::-1]])


def change_visible_text(body, rng):
    block = list_replies(body)[0]["content"][0]
    if block["type"] == "thinking":
        block["thinking"] = rng.choice(["", "Other."])


def hoist_system_message(body, rng):
    hoisted = body["messages"].pop(1)["content"] if body["messages"][1]["role"] == "system" else ""
    body["system"] += rng.choice([hoisted, hoisted[::-1]])


MISTAKES = (
    change_system,
    rewrite_first_answer,
    remove_thinking,
    remove_question,
    damage_signature,
    change_visible_text,
    hoist_system_message,
    lambda body, rng: body["tools"].append({"name": rng.choice("xxxy"), "input_schema": {}}),
    lambda body, rng: body["tools"][0].update(description=rng.choice(["New.", "New.", ""])),
    lambda body, rng: body["messages"].__delitem__(slice(1, 3)),
    lambda body, rng: body.update(model=rng.choice([MODEL, "claude-opus-5"])),
    lambda body, rng: None,
)


def generate_conversation(plan_seed, rng):
    """Yield the records of a conversation. `plan_seed` chooses its blocks and its mistake, and `rng` the rest."""
    plan = random.Random(plan_seed)
    mistake = MISTAKES[plan_seed % len(MISTAKES)]
    body = {
        "model": MODEL,
        "system": PROMPT,
        "tools": [{"name": "search", "input_schema": {"type": "object"}}],
        "messages": [{"role": "user", "content": [{"type": "text", "text": make_text(rng)}]}],
    }
    if mistake is hoist_system_message:
        body["messages"].append({"role": "system", "content": rng.randbytes(30).hex()})
    start_time = 1.8e9 + rng.randrange(10**6)
    has_timestamps = plan.random() < 0.8
    for turn in range(plan.randrange(3, 5)):
        if turn == 2:
            mistake(body, rng)
        record = {"team": rng.choice("ab"), "session": 0, "request": copy.deepcopy(body), "status": 200}
        if has_timestamps:
            record["timestamp"] = start_time + turn
        if turn == 2 and mistake is damage_signature:
            yield record | {"status": 400, "url": "/v1/messages", "response": {"error": {"message": SIGNATURE_ERROR}}}
            return
        thinking = {"type": "thinking", "thinking": "Hmm.", "signature": rng.randbytes(rng.randrange(20, 90)).hex()}
        content = [thinking] * (turn == 0 or plan.random() < 0.8)
        if plan.random() < 0.5:
            call_id = f"toolu_{rng.randbytes(8).hex()}"
            content.append({"type": "tool_use", "id": call_id, "name": "search", "input": {"query": make_text(rng)}})
            answer = {"type": "tool_result", "tool_use_id": call_id, "content": make_text(rng)}
        else:
            content.append({"type": "text", "text": make_text(rng)})
            answer = {"type": "text", "text": make_text(rng)}
        usage = rng.choice([{}, {"input_tokens": rng.randrange(900), "output_tokens": rng.randrange(900)}])
        usage.update(rng.choice([{}, {"cache_creation_input_tokens": rng.randrange(900)}]))
        reply = {"id": rng.randbytes(8).hex(), "type": "message", "model": body["model"], "content": content}
        yield record | {"response": reply | {"usage": usage}}
        body["messages"] += [
            {"role": "assistant", "content": copy.deepcopy(content)},
            {"role": "user", "content": [answer]},
        ]


def generate_records(seed, conversation_count=360):
    rng = random.Random(seed)
    plan_seeds = range(seed * len(MISTAKES), (seed + 1) * len(MISTAKES))
    conversations = (generate_conversation(rng.choice(plan_seeds), rng) for _ in range(conversation_count))
    return [record for conversation in conversations for record in conversation]


@pytest.fixture
def copied_counts(monkeypatch):
    """The number of requests of each conversation that was copied from the cache."""
    counts = []
    copy_conversations = structure_cache._copy_conversations

    def count_copies(analysis, *arguments):
        counts.append(len(analysis.request_indexes))
        return copy_conversations(analysis, *arguments)

    monkeypatch.setattr(structure_cache, "_copy_conversations", count_copies)
    return counts


@pytest.mark.parametrize("options", [{}, {"no_content": True}, {"assume_thinking": True}], ids=str)
@pytest.mark.parametrize("seed", range(4))
def test_a_cached_and_a_cold_analysis_give_equal_reports(tmp_path, monkeypatch, copied_counts, seed, options):
    directory = scatter_records(generate_records(seed), tmp_path / "log", seed)
    monkeypatch.setattr(partitions, "PARTITION_REQUEST_COUNT", 10**9)
    monkeypatch.setattr("thinkbind.analysis.quotes._MAX_QUOTED_FINDINGS", 10**9)
    report = thinkbind.check(directory, group_by="team", **options)
    assert sum(copied_counts) > report.requests / 5
    monkeypatch.setattr(structure, "_MAX_REQUEST_COUNT", 0)
    copied_counts.clear()
    assert report == thinkbind.check(directory, group_by="team", **options)
    assert not copied_counts
    assert len({finding.cause for finding in report.findings}) > 5


def record_turns(rng, edit_body, turn_count=2, thinking_text="Hmm.", reply_bytes=40, signature=None):
    """Return the records of a chat. `edit_body` changes its last request."""
    body = {"model": MODEL, "system": f"{PROMPT} Step 10.", "messages": [make_user_message(rng.randbytes(9).hex())]}
    records = []
    for turn in range(turn_count):
        if turn == turn_count - 1:
            edit_body(body)
        thinking = {"type": "thinking", "thinking": thinking_text, "signature": signature or rng.randbytes(30).hex()}
        content = [thinking, make_text_block(rng.randbytes(reply_bytes).hex())]
        reply = {"type": "message", "model": MODEL, "content": content}
        records.append(copy.deepcopy({"timestamp": 1.8e9 + turn, "request": body, "status": 200, "response": reply}))
        body["messages"] += [{"role": "assistant", "content": content}, make_user_message(rng.randbytes(9).hex())]
    return records


def replace_step(text, has_thinking=True):
    def edit_body(body):
        body["system"] = f"{PROMPT} Step {text}."
        if not has_thinking:
            remove_thinking(body, None)

    return edit_body


def rewrite_last_turn(body):
    body["messages"][-3] = make_user_message(body["messages"][-3]["content"][0]["text"][::-1])
    del body["messages"][-2]["content"][0]


@pytest.mark.parametrize(
    "variants",
    [
        [{"edit_body": replace_step(text)} for text in ("11", "zz")],
        [{"edit_body": replace_step(text, has_thinking=False)} for text in ("z", "z" * 1000)],
        [{"edit_body": replace_step("10", has_thinking=False), "thinking_text": text} for text in ("", "Hmm.")],
        [{"edit_body": rewrite_last_turn, "turn_count": 3, "reply_bytes": size} for size in (2, 40)],
    ],
    ids=["prompt_template", "prompt_length", "empty_thinking_text", "reply_length"],
)
def test_conversations_that_differ_in_one_detail_are_not_taken_for_each_other(tmp_path, monkeypatch, variants):
    rng = random.Random(0)
    records = [record for options in variants * 2 for record in record_turns(rng, **options)]
    (tmp_path / "log.jsonl").write_bytes(encode_records(records))
    report = thinkbind.check(tmp_path)
    monkeypatch.setattr(structure, "_MAX_REQUEST_COUNT", 0)
    assert report == thinkbind.check(tmp_path)


def test_the_files_of_a_repeated_signature_are_not_taken_from_another_conversation(tmp_path):
    rng = random.Random(0)
    files = {"a": [], "b": []}
    for number, names in enumerate(["aaaa", "aabb"] * 2):
        chats = (record_turns(rng, replace_step("11"), signature=f"scrubbed-{number}") for _ in range(2))
        records = [record for chat in chats for record in chat]
        for index, (name, record) in enumerate(zip(names, records, strict=True)):
            if index % 2:
                record["response"]["content"][0]["signature"] = rng.randbytes(30).hex()
            files[name].append(record | {"timestamp": 1.8e9 + index})
    for name, records in files.items():
        (tmp_path / f"{name}.jsonl").write_bytes(encode_records(records))
    assert [finding.cause for finding in thinkbind.check(tmp_path).findings] == ["system_rerendered"] * 4


@pytest.mark.parametrize("unanswered_count", [0, 1])
def test_an_unrelated_record_without_a_timestamp_leaves_conversations_in_time_order(tmp_path, unanswered_count):
    rng = random.Random(0)
    records = []
    for _ in range(2):
        first, earlier = record_turns(rng, replace_step("11"))
        later = record_turns(rng, lambda body: None)[1] | {"request": earlier["request"], "timestamp": 1.9e9}
        records += [first, later, earlier]
    (untimed,) = record_turns(rng, lambda body: None, turn_count=1)
    del untimed["timestamp"]
    unanswered = {"url": "/v1/messages", "request": untimed["request"] | {"system": "Other."}}
    records += [untimed] + [unanswered] * unanswered_count
    (tmp_path / "log.jsonl").write_bytes(encode_records(records))
    assert [finding.request for finding in thinkbind.check(tmp_path).findings] == [2, 5]


def test_cached_conversations_still_show_which_agent_is_the_older(tmp_path):
    rng = random.Random(0)
    records = [record for _ in range(2) for record in record_turns(rng, lambda body: None, turn_count=1)]
    side_call, main_call = record_turns(rng, lambda body: body["messages"][0].update(content="Another question."))
    side_call["request"]["system"] = "You route questions."
    (tmp_path / "log.jsonl").write_bytes(encode_records([*records, side_call, main_call]))
    assert [finding.cause for finding in thinkbind.check(tmp_path).findings] == ["side_call_replayed"]


def test_the_report_does_not_depend_on_which_process_cached_a_structure(tmp_path, monkeypatch):
    directory = scatter_records(generate_records(0), tmp_path / "log", 0)
    monkeypatch.setattr(partitions, "PARTITION_REQUEST_COUNT", 300)
    assert thinkbind.check(directory, jobs=3) == thinkbind.check(directory, jobs=1)


def test_one_edit_among_many_clean_conversations_of_the_same_shape_is_found(tmp_path):
    rng = random.Random(0)
    clean_seed = len(MISTAKES) - 1
    conversations = [list(generate_conversation(clean_seed, rng)) for _ in range(100)]
    conversations[70][-1]["request"]["messages"][0]["content"][0]["text"] = "Another question."
    (tmp_path / "log.jsonl").write_bytes(encode_records(record for records in conversations for record in records))
    (finding,) = thinkbind.check(tmp_path).findings
    assert (finding.cause, finding.conversation) == ("first_message_rewritten", 70)
    assert finding.after == '"Another question."'


def test_a_later_check_does_not_reuse_the_verdicts_of_other_options(tmp_path):
    (tmp_path / "log.jsonl").write_bytes(encode_records(generate_records(0, conversation_count=100)))
    thinkbind.check(tmp_path, no_content=True)
    assert any(finding.after for finding in thinkbind.check(tmp_path).findings)
